"""How near a host is to running out, and what to do about it. Pure functions.

Guests' disks are always thin, and their memory is with an overcommit. So what they were promised
says little, and this goes by what they have written.
"""

from dataclasses import dataclass
from typing import Literal, get_args

from fireyard.model.hosts import HostUsage, Pressure
from fireyard.system.btrfs import Room

Resource = Literal["memory", "disk", "metadata"]

_LEVELS: tuple[Pressure, ...] = get_args(Pressure)
_MEMORY_SHARES = (0.8, 0.9, 1.0)
_DISK_STEP_SHARE, _LEAST_DISK_STEP_MIB = 0.03, 256
_METADATA_STEP_SHARE, _LEAST_METADATA_STEP_MIB = 0.0002, 32
_WORTH_SHEDDING_MIB = 32
_GROWING_MIB = 4
_HEAVIEST = 8


@dataclass(frozen=True)
class Footprint:
    promised_mib: int
    memory_mib: int
    disk_mib: int
    """A block that is written twice counts twice, up to the size of the disk."""
    disk_traffic_mib: int
    released_mib: int = 0
    """Memory that the guest has given back, but that its next snapshot may still write."""


@dataclass(frozen=True)
class Budget:
    memory_mib: int
    """What the host really has for guests."""
    is_overcommitted: bool
    disk_reserve_mib: int


def assess(footprints: dict[str, Footprint], room: Room, budget: Budget) -> HostUsage:
    vms = footprints.values()
    written_mib = sum(vm.memory_mib for vm in vms)
    memory = sum(written_mib >= share * budget.memory_mib for share in _MEMORY_SHARES)
    if sum(vm.promised_mib for vm in vms) <= budget.memory_mib:
        # It cannot run out while it has promised no more than it has, but it may promise more.
        memory = min(memory, budget.is_overcommitted)

    # Even a critical host has room to save any one of its VMs, which is how it is relieved.
    to_save = (
        min(vm.promised_mib, vm.memory_mib + vm.released_mib + budget.disk_reserve_mib)
        for vm in vms
    )
    spare_mib = room.free_mib - max(to_save, default=0)
    step = max(_LEAST_DISK_STEP_MIB, _DISK_STEP_SHARE * room.total_mib)
    disk = sum(spare_mib < steps * step for steps in (3, 2, 1))

    step = max(_LEAST_METADATA_STEP_MIB, _METADATA_STEP_SHARE * room.total_mib)
    metadata = sum(room.free_metadata_mib < steps * step for steps in (3, 2, 1))

    levels: dict[Resource, int] = {"memory": memory, "disk": disk, "metadata": metadata}
    worst = max(levels, key=lambda resource: levels[resource])
    weights = {
        vm_id: vm.memory_mib if worst == "memory" else vm.disk_mib
        for vm_id, vm in footprints.items()
    }
    heavy = [vm_id for vm_id in weights if weights[vm_id] >= _WORTH_SHEDDING_MIB and levels[worst]]
    return HostUsage(
        pressure=_LEVELS[levels[worst]],
        short_of=worst if levels[worst] else None,
        written_memory_mib=written_mib,
        free_disk_mib=room.free_mib,
        free_metadata_mib=room.free_metadata_mib,
        heaviest=sorted(heavy, key=lambda vm_id: -weights[vm_id])[:_HEAVIEST],
    )


def has_grown(before: Footprint, after: Footprint, short_of: Resource | None) -> bool:
    if short_of == "memory":
        return after.memory_mib - before.memory_mib >= _GROWING_MIB
    return after.disk_traffic_mib - before.disk_traffic_mib >= _GROWING_MIB
