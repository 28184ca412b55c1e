"""`fireyard down`. It inspects the machine's actual state, so it also cleans up after a crash."""

from fireyard.local import programs
from fireyard.local.data_disk import unmount_data_disk
from fireyard.local.layout import DataDir
from fireyard.local.postgres import Postgres
from fireyard.local.service import Service, stop_all
from fireyard.model.local_hosts import MAX_WORKERS
from fireyard.system.cgroups import Cgroup
from fireyard.system.files import remove_tree
from fireyard.system.programs import HostError


def stop_services(data: DataDir) -> None:
    """Stop the platform's processes. VMs keep running, and the next workers adopt them."""
    stop_all([programs.watchdog(data)])
    stop_all(programs.all_possible_servers(data))
    stop_all([Postgres(data).stoppable()])


def take_down(data: DataDir, save_sandboxes: bool) -> None:
    """Stop every process and VM, and unmount the data disk. The data folder is kept.

    With `save_sandboxes`, each worker first hibernates its VMs (the worker's `park` action).
    """
    stop_services(data)
    clear_bench(data)
    config = data.read_config()
    failures = []
    for number in range(1, MAX_WORKERS + 1):
        vms = Cgroup(data.cgroup_parent(number))
        if save_sandboxes and config and vms.children():
            try:
                programs.run_worker_action(programs.worker(data, config, number), "park")
            except HostError as error:
                failures.append(f"{error}\n")
                continue  # If the machine is shutting down, the other workers get no second chance.
        vms.destroy()
    if failures:
        raise HostError(
            f"{''.join(failures)}The sandboxes that were not saved are still running. Run "
            "`fireyard up` to keep them, or `fireyard down --discard` to terminate them."
        )
    Postgres(data).release()
    unmount_data_disk(data)


def clear_bench(data: DataDir) -> None:
    """Remove everything that a benchmark started, even if the benchmark was killed."""
    for folder in data.bench.glob("*"):
        discard(DataDir(folder))
    remove_tree(data.bench)
    Cgroup(f"{data.name}-bench").destroy()
    remove_tree(data.volume / "bench")


def discard(data: DataDir) -> None:
    """Stop everything in a data folder without saving sandboxes, and delete the folder."""
    stop_services(data)
    stop_all(Service(data, file.stem) for file in data.pid_files.glob("*.pid"))
    take_down(data, save_sandboxes=False)
    remove_tree(data.root)
