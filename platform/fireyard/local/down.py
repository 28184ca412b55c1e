"""`fireyard down`. It works from what is on the machine, so it also cleans up after a crash."""

from fireyard.local import programs
from fireyard.local.layout import DataDir
from fireyard.local.postgres import Postgres
from fireyard.local.service import Service, stop_all
from fireyard.local.volume import unmount_volume
from fireyard.model.local_hosts import MAX_WORKERS
from fireyard.system.cgroups import Cgroup
from fireyard.system.files import remove_tree
from fireyard.system.programs import HostError


def stop_programs(data: DataDir) -> None:
    """VMs run on, and the next workers adopt them."""
    stop_all([programs.watchdog(data)])
    stop_all(programs.every_possible_server(data))
    stop_all([Postgres(data).stoppable()])


def take_down(data: DataDir, save_sandboxes: bool) -> None:
    stop_programs(data)
    clear_bench(data)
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


def clear_bench(data: DataDir) -> None:
    """Remove all that a benchmark has started, even one that was killed."""
    for folder in data.bench.glob("*"):
        discard(DataDir(folder))
    remove_tree(data.bench)
    Cgroup(f"{data.name}-bench").destroy()
    remove_tree(data.volume / "bench")


def discard(data: DataDir) -> None:
    stop_programs(data)
    stop_all(Service(data, file.stem) for file in data.pid_files.glob("*.pid"))
    take_down(data, save_sandboxes=False)
    remove_tree(data.root)
