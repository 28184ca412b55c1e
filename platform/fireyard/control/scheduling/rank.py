"""Pure functions that decide which hosts can run a sandbox, and in which order to try them."""

import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TypeVar

from fireyard.control.cloud.provider import GroupSettings
from fireyard.model.errors import Code, ConflictError, InvalidRequestError, UnavailableError
from fireyard.model.hosts import HostInfo
from fireyard.model.plurals import counted
from fireyard.model.sandboxes import MachineSize
from fireyard.model.snapshots import SnapshotTraits
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.fleet.unmet_demand import ReservedRoom

Host = TypeVar("Host", bound=HostInfo)

_CAPACITY_RETRY_SECONDS = 2
_BEST_TRIED, _ROOMIEST_TRIED = 3, 2
_STARTING_PER_HOST = 16
_STARTS_PER_ROUND = 8
_NONE_STARTING: Mapping[str, int] = MappingProxyType({})


def rank_hosts(
    hosts: Iterable[Host],
    size: MachineSize,
    with_copy: str | None = None,
    *,
    with_disk: Collection[str] = (),
    with_boot_snapshot: str | None = None,
    starting: Mapping[str, int] = _NONE_STARTING,
) -> list[Host]:
    """Return the hosts that have capacity, best first.

    The preferences, in order: a working gateway, a copy of the snapshot, few starts in progress,
    the template's disk, its boot snapshot, no need to evict a pooled VM, and the fullest host (so
    that other hosts can empty).
    """

    def rank(host: Host) -> tuple[object, ...]:
        return (
            not host.has_gateway,
            host.name != with_copy,
            start_round(starting.get(host.name, 0)),
            host.name not in with_disk,
            bool(with_boot_snapshot)
            and not (host.usage and with_boot_snapshot in host.usage.bases),
            not _room_beside_pools(host, size),
            _free_mib(host),
            host.name,
        )

    return sorted(
        (host for host in hosts if host.takes_sandboxes and room_for(host, size)), key=rank
    )


def start_round(starts: int) -> int:
    """Return how many full rounds of starts a host is busy with. Hosts take rounds in turn."""
    return starts // _STARTS_PER_ROUND


def without_reserved(hosts: list[Host], reserved: Iterable[ReservedRoom]) -> list[Host]:
    """Return the hosts as a new sandbox finds them: room reserved for resumes counts as used."""
    by_name = {host.name: host for host in hosts}
    for room in reserved:
        if host := by_name.get(room.host):
            by_name[room.host] = host.with_more(room.sandboxes, room.vcpus, room.memory_mib)
    return list(by_name.values())


def spread_batch(
    ranked: list[Host], size: MachineSize, count: int, starting: Mapping[str, int]
) -> list[Host]:
    """Return a host for each sandbox of a batch, as if the sandboxes were placed one by one."""
    places = (
        (not host.has_gateway, start_round(starting.get(host.name, 0) + taken), position)
        for position, host in enumerate(ranked)
        for taken in range(min(count, room_for(host, size)))
    )
    chosen = [ranked[position] for *_, position in heapq.nsmallest(count, places)]
    if len(chosen) < count:
        raise no_capacity_error(f"The hosts have room for {len(chosen)} of {count}.")
    return chosen


def shortlist(ranked: list[Host]) -> list[Host]:
    """Return the best few hosts, and the emptiest few as a fallback.

    Concurrent requests all pick the same best hosts, and may fill them.
    """
    roomiest = sorted(ranked[_BEST_TRIED:], key=_free_mib, reverse=True)
    return ranked[:_BEST_TRIED] + roomiest[:_ROOMIEST_TRIED]


def spread_children(
    hosts: Iterable[HostInfo], size: MachineSize, count: int, with_copy: str
) -> list[str]:
    """Return a host for each child of a fork. Siblings share memory, so hosts fill in turn."""
    ranked = rank_hosts(hosts, size, with_copy)
    places = [host.name for host in ranked for _ in range(min(count, room_for(host, size)))]
    if len(places) < count:
        raise no_capacity_error(f"The compatible hosts have room for {len(places)} of {count}.")
    return places[:count]


def spread_pooled(hosts: Iterable[HostRow], size: MachineSize, count: int) -> list[str]:
    """Return a host for each of up to `count` pooled VMs, ranked as for sandboxes."""
    ranked = rank_hosts(filter(can_hold_standby_vms, hosts), size)
    ranked.sort(key=lambda host: bool(host.unknown_vms))  # Unknown VMs use uncounted memory.
    return [
        host.name
        for host in ranked
        for _ in range(min(_room_beside_pools(host, size), _STARTING_PER_HOST - host.starting_vms))
    ][: max(count, 0)]


def rank_destinations(
    hosts: list[Host], source: HostInfo, size: MachineSize, last_failed: str | None
) -> list[Host]:
    """Return the hosts that a sandbox can move to. It must not fill a second host's disk."""

    def may_overfill(host: HostInfo) -> bool:
        return not host.usage or host.usage.free_disk_mib < 2 * (size.disk_mib + size.memory_mib)

    is_filling = bool(source.usage and source.usage.short_of in ("disk", "metadata"))
    able = [
        host
        for host in hosts
        if host.name != source.name and can_hold_standby_vms(host) and host.can_stand_in_for(source)
    ]
    ranked = [host for host in rank_hosts(able, size) if not (is_filling and may_overfill(host))]
    return sorted(ranked, key=lambda host: (host.name == last_failed, may_overfill(host)))


def can_hold_standby_vms(host: HostInfo) -> bool:
    """Return whether the host has a gateway, and has sent a heartbeat since it registered."""
    return host.usage is not None and host.has_gateway


def able_to_run(
    hosts: list[Host], size: MachineSize, traits: SnapshotTraits | None, advice: str = ""
) -> list[Host]:
    """Return the hosts that can load a snapshot with `traits`, whether or not they have capacity.

    Raises if waiting would not help. Hosts that are only restarting count as able. A host that has
    not passed its canary checks may yet prove able.
    """
    present = [host for host in hosts if host.lost_at is None]
    able = [host for host in present if traits is None or host.can_load(traits)]
    if any(host.is_ready and host.status != "on_trial" for host in present):
        if not able:
            detail = f"No host can load this snapshot, which needs {traits}. {advice}".strip()
            raise ConflictError(Code.NO_COMPATIBLE_HOST, detail)
        if (largest := max(host.memory_mib for host in able)) < size.memory_mib:
            detail = f"memory_mib: the largest host has {largest} MiB, so waiting will not help."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "memory_mib")
        if (largest := max(host.vcpus or size.vcpus for host in able)) < size.vcpus:
            detail = f"vcpus: the largest host has {largest} vCPUs, so waiting will not help."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "vcpus")
    return able


def why_none_has_room(hosts: Iterable[HostInfo], size: MachineSize) -> str:
    """Return a sentence that tells the user why no host has capacity."""
    serving = [host for host in hosts if host.is_ready and host.status == "in_service"]
    for host in serving:
        if host.usage and host.usage.short_of and room_for(host, size):
            return f"Host {host.name} lacks free {host.usage.short_of}."
    if any(_free_mib(h) >= size.memory_mib and not _room_by_vcpus(h, size) for h in serving):
        return f"No host has {counted(size.vcpus, 'vCPU')} and {size.memory_mib} MiB free."
    return f"No host has {size.memory_mib} MiB free." if serving else "No host is ready."


def is_scaled_to_zero(groups: Sequence[GroupSettings], hosts: Iterable[HostInfo]) -> bool:
    """Return whether the fleet has no hosts, and its groups' minimum sizes allow that."""
    may_be_empty = bool(groups) and not any(group.min_size for group in groups)
    return may_be_empty and all(host.status == "ending" for host in hosts)


def no_capacity_error(cause: str) -> UnavailableError:
    """Return the retryable error for a sandbox that no host has capacity for."""
    detail = f"There is no room for the sandbox. {cause}"
    return UnavailableError(Code.NO_CAPACITY, detail, retry_after=_CAPACITY_RETRY_SECONDS)


def free_mib(hosts: Iterable[HostInfo]) -> int:
    """Return the unreserved memory of the hosts that accept sandboxes."""
    return sum(max(0, _free_mib(host)) for host in hosts if host.takes_sandboxes)


def room_for(host: HostInfo, size: MachineSize) -> int:
    """Return how many more sandboxes of this size fit on the host, if pooled VMs are evicted."""
    places = host.max_sandboxes - host.used_sandboxes
    return max(0, min(_free_mib(host) // size.memory_mib, _room_by_vcpus(host, size), places))


def _room_by_vcpus(host: HostInfo, size: MachineSize) -> int:
    if host.vcpus is None:
        return host.max_sandboxes
    return max(0, host.vcpus - host.used_vcpus) // size.vcpus


def _room_beside_pools(host: HostInfo, size: MachineSize) -> int:
    places = host.max_sandboxes - host.used_sandboxes - host.pooled_vms
    by_memory = (_free_mib(host) - host.pooled_memory_mib) // size.memory_mib
    return max(0, min(by_memory, _room_by_vcpus(host, size) - host.pooled_vms, places))


def _free_mib(host: HostInfo) -> int:
    return host.memory_mib - host.used_memory_mib
