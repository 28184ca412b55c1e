"""`fireyard down`. It works from what is on the machine, so it also cleans up after a crash."""

from fireyard.local import programs
from fireyard.local.layout import DataDir
from fireyard.local.postgres import Postgres
from fireyard.local.service import stop_all
from fireyard.local.volume import unmount_volume
from fireyard.model.local_hosts import MAX_WORKERS
from fireyard.system.cgroups import Cgroup
from fireyard.system.programs import HostError


def stop_programs(data: DataDir) -> None:
    """VMs run on, and the next workers adopt them."""
    stop_all([programs.watchdog(data)])
    stop_all(programs.every_possible_server(data))
    stop_all([Postgres(data).stoppable()])


def take_down(data: DataDir, save_sandboxes: bool) -> None:
    stop_programs(data)
    config = data.read_config()
    for number in range(1, MAX_WORKERS + 1):
        vms = Cgroup(data.cgroup_parent(number))
        if save_sandboxes and config and vms.children():
            try:
                programs.run_worker_action(programs.worker(data, config, number), "park")
            except HostError as error:
                raise HostError(
                    f"{error}\nThe unsaved sandboxes still run. `fireyard up` carries on with "
                    "them; `fireyard down --discard` ends them."
                ) from error
        vms.destroy()
    Postgres(data).release()
    unmount_volume(data)
