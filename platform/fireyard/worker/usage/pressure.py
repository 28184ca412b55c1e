"""Pure functions that rate how close a host is to running out of memory or disk.

Guests' disks are thinly provisioned, and so is their memory when the host is overcommitted. The
sizes that guests were given therefore say little, and pressure is based on what guests have
written.
"""

from dataclasses import dataclass
from typing import Literal, get_args

from fireyard.model.hosts import HostUsage, Pressure
from fireyard.system.btrfs import DiskSpace

Resource = Literal["memory", "disk", "metadata"]

_LEVELS: tuple[Pressure, ...] = get_args(Pressure)
_MEMORY_SHARES = (0.8, 0.9, 1.0)
_DISK_STEP_SHARE, _MIN_DISK_STEP_MIB = 0.03, 256
_METADATA_STEP_SHARE, _MIN_METADATA_STEP_MIB = 0.0002, 32
_MIN_HEAVY_MIB = 32
_GROWING_MIB = 4
_HEAVIEST = 8


@dataclass(frozen=True)
class VmFootprint:
    """One VM's memory size, and the memory and disk that the VM has actually written."""

    allocated_mib: int
    memory_mib: int
    disk_mib: int
    """A block that is written twice counts twice, up to the size of the disk."""
    disk_traffic_mib: int
    released_mib: int = 0
    """Memory that the guest has given back, but that its next snapshot may still write."""


@dataclass(frozen=True)
class HostBudget:
    """The host's real memory for guests, and the disk space that must stay free."""

    memory_mib: int
    """The memory available to guests, before any overcommit."""
    is_overcommitted: bool
    disk_reserve_mib: int


def assess(footprints: dict[str, VmFootprint], space: DiskSpace, budget: HostBudget) -> HostUsage:
    """Return the pressure on the scarcest resource, and the VMs that use most of it."""
    vms = footprints.values()
    written_mib = sum(vm.memory_mib for vm in vms)
    memory = sum(written_mib >= share * budget.memory_mib for share in _MEMORY_SHARES)
    if sum(vm.allocated_mib for vm in vms) <= budget.memory_mib:
        # A host that has allocated no more than its real memory cannot run out. If it is allowed to
        # overcommit, it can still become `tight`, which stops new allocations.
        memory = min(memory, budget.is_overcommitted)

    # Even a critical host must have room to save any one VM, because saving relieves the host.
    to_save = (
        min(vm.allocated_mib, vm.memory_mib + vm.released_mib + budget.disk_reserve_mib)
        for vm in vms
    )
    headroom_mib = space.free_mib - max(to_save, default=0)
    step = max(_MIN_DISK_STEP_MIB, _DISK_STEP_SHARE * space.total_mib)
    disk = sum(headroom_mib < steps * step for steps in (3, 2, 1))

    step = max(_MIN_METADATA_STEP_MIB, _METADATA_STEP_SHARE * space.total_mib)
    metadata = sum(space.free_metadata_mib < steps * step for steps in (3, 2, 1))

    levels: dict[Resource, int] = {"memory": memory, "disk": disk, "metadata": metadata}
    worst = max(levels, key=lambda resource: levels[resource])
    weights = {
        vm_id: vm.memory_mib if worst == "memory" else vm.disk_mib
        for vm_id, vm in footprints.items()
    }
    heavy = [vm_id for vm_id in weights if weights[vm_id] >= _MIN_HEAVY_MIB and levels[worst]]
    return HostUsage(
        pressure=_LEVELS[levels[worst]],
        short_of=worst if levels[worst] else None,
        written_memory_mib=written_mib,
        free_disk_mib=space.free_mib,
        free_metadata_mib=space.free_metadata_mib,
        heaviest=sorted(heavy, key=lambda vm_id: -weights[vm_id])[:_HEAVIEST],
    )


def has_grown(before: VmFootprint, after: VmFootprint, short_of: Resource | None) -> bool:
    """Return whether a VM has used noticeably more of the scarce resource since `before`."""
    if short_of == "memory":
        return after.memory_mib - before.memory_mib >= _GROWING_MIB
    return after.disk_traffic_mib - before.disk_traffic_mib >= _GROWING_MIB
