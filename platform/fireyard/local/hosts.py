"""The list of local hosts, each a worker and a gateway. Rolls and the autoscaler also change it."""

from fireyard.local.layout import DataDir, LocalConfig, gateway_name
from fireyard.local.service import Service, stop_all
from fireyard.model.local_hosts import MAX_WORKERS, LocalHost, read_hosts, worker_name
from fireyard.system.cgroups import Cgroup
from fireyard.system.files import remove_tree, write_atomically
from fireyard.system.programs import HostError


def reconcile_hosts(data: DataDir, config: LocalConfig, previous: LocalConfig | None) -> None:
    """Add or remove hosts to fit `config`. Raise HostError if a surplus host has sandboxes."""
    remove_terminating_hosts(data)
    hosts = read_hosts(data.hosts)
    is_shrinking = previous is not None and config.worker_limit < previous.worker_limit
    surplus = hosts[config.worker_limit :] if is_shrinking else []
    if occupied := [host.number for host in surplus if data.has_vms(host.number)]:
        raise HostError(
            f"Worker {occupied[-1]} still has sandboxes, so it cannot be removed. Run "
            "`fireyard up` with the previous number of workers, then "
            f"`fireyard fleet drain {worker_name(occupied[-1])}`."
        )
    for host in surplus:
        _remove(data, host)
    taken = {host.number for host in hosts}
    free = [number for number in range(1, MAX_WORKERS + 1) if number not in taken]
    _add(data, free[: max(0, config.workers - len(hosts))])


def remove_terminating_hosts(data: DataDir) -> None:
    """Remove each host that the control plane has asked to terminate."""
    for host in read_hosts(data.hosts):
        if host.is_terminating:
            _remove(data, host)


def _add(data: DataDir, numbers: list[int]) -> None:
    data.hosts.mkdir(mode=0o700, exist_ok=True)
    for host in map(LocalHost.new, numbers):
        write_atomically(host.file_in(data.hosts), host.model_dump_json())


def _remove(data: DataDir, host: LocalHost) -> None:
    """Stop a host and delete its data.

    The host's file is deleted last, because the control plane takes its absence as proof that
    nothing runs on the host.
    """
    stop_all(Service(data, name(host.number)) for name in (worker_name, gateway_name))
    Cgroup(data.cgroup_parent(host.number)).destroy()
    remove_tree(data.worker_dir(host.number))
    host.file_in(data.hosts).unlink()
