"""Which workers a platform on this machine has. A roll or the autoscaler may have changed them."""

from fireyard.local.layout import DataDir, LocalConfig, gateway_name
from fireyard.local.service import Service, stop_all
from fireyard.model.local_hosts import MAX_WORKERS, LocalHost, read_hosts, worker_name
from fireyard.system.cgroups import Cgroup
from fireyard.system.files import remove_tree, write_atomically
from fireyard.system.programs import HostError


def settle_hosts(data: DataDir, config: LocalConfig, earlier: LocalConfig | None) -> None:
    """Have as many as it is to start with, and refuse a change that would strand a sandbox."""
    if earlier and not data.hosts.exists():
        _add(data, list(range(1, earlier.workers + 1)))
    end_terminated_hosts(data)
    hosts = read_hosts(data.hosts)
    is_shrinking = earlier is not None and config.most_workers < earlier.most_workers
    surplus = hosts[config.most_workers :] if is_shrinking else []
    if occupied := [host.number for host in surplus if data.has_vms(host.number)]:
        raise HostError(
            f"Worker {occupied[-1]} still has sandboxes. Start it as before, and drain it first."
        )
    for host in surplus:
        _end(data, host)
    taken = {host.number for host in hosts}
    free = [number for number in range(1, MAX_WORKERS + 1) if number not in taken]
    _add(data, free[: max(0, config.workers - len(hosts))])


def end_terminated_hosts(data: DataDir) -> None:
    for host in read_hosts(data.hosts):
        if host.is_terminating:
            _end(data, host)


def _add(data: DataDir, numbers: list[int]) -> None:
    data.hosts.mkdir(mode=0o700, exist_ok=True)
    for host in map(LocalHost.new, numbers):
        write_atomically(host.file_in(data.hosts), host.model_dump_json())


def _end(data: DataDir, host: LocalHost) -> None:
    """Its file goes last: control takes that as proof that nothing runs there."""
    stop_all(Service(data, name(host.number)) for name in (worker_name, gateway_name))
    Cgroup(data.cgroup_parent(host.number)).destroy()
    remove_tree(data.worker_dir(host.number))
    host.file_in(data.hosts).unlink()
