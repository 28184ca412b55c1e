"""Measuring what guests use, and freezing the growing VMs when pressure is critical.

Control relieves a host by moving or suspending sandboxes. Freezing gives control the time to do so,
and needs neither control nor the database.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress

from fireyard.model import limits
from fireyard.model.hosts import HostUsage
from fireyard.system.btrfs import DataDisk
from fireyard.worker.metrics import record_usage
from fireyard.worker.sandboxes.sandbox_vm import SandboxVm
from fireyard.worker.usage.pressure import HostBudget, VmFootprint, assess, has_grown
from fireyard.worker.vmm import logs
from fireyard.worker.vmm.pages import disk_traffic_bytes, released_bytes, written_bytes
from fireyard.worker.vmm.vm import BASE_DISK_FILE, ROOT_DISK_FILE, Vm

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 0.5
_INSPECTION_SECONDS = 10
_BLOCK_BYTES = 512


class UsageMonitor:
    """Samples the host's usage twice a second. `usage` and `footprints` are the latest result."""

    def __init__(
        self, sandboxes: Mapping[str, SandboxVm], data_disk: DataDisk, budget: HostBudget
    ) -> None:
        self.usage = HostUsage()
        self.footprints: dict[str, VmFootprint] = {}
        self._sandboxes = sandboxes
        self._data_disk = data_disk
        self._budget = budget
        self._before_critical: dict[str, VmFootprint] = {}
        self._released_mib: dict[str, int] = {}
        self._next_inspection = 0.0

    async def run(self) -> None:
        """Sample, and freeze or thaw VMs as the pressure changes, until cancelled."""
        while True:
            try:
                await self._sample()
            except OSError as error:
                log.warning("cannot measure this host: %s", error)
            await asyncio.sleep(_SAMPLE_SECONDS)

    async def _sample(self) -> None:
        resident = [sandbox for sandbox in self._sandboxes.values() if sandbox.uses_memory]
        if time.monotonic() >= self._next_inspection:
            running = [sandbox.vm for sandbox in resident if sandbox.report().status == "running"]
            self._released_mib = await asyncio.to_thread(_inspect, running)
            self._next_inspection = time.monotonic() + _INSPECTION_SECONDS
        vms = [sandbox.vm for sandbox in resident]
        footprints = await asyncio.to_thread(_measure, vms, self._released_mib)
        space = await asyncio.to_thread(self._data_disk.space)
        usage = assess(footprints, space, self._budget)
        record_usage(usage, space, len(resident))
        if usage.pressure != self.usage.pressure:
            log.warning("pressure is now %s (%s)", usage.pressure, usage.short_of or "relieved")
        self.usage, self.footprints = usage, footprints
        if usage.pressure != "critical":
            self._before_critical = footprints
            await asyncio.gather(*(sandbox.thaw_vcpus() for sandbox in resident))
            return
        growing = [
            sandbox
            for sandbox in resident
            if (now := footprints.get(sandbox.vm.id))
            and has_grown(self._before_critical.setdefault(sandbox.vm.id, now), now, usage.short_of)
        ]
        await asyncio.gather(*(sandbox.freeze_vcpus() for sandbox in growing))


def _inspect(vms: list[Vm]) -> dict[str, int]:
    """Trim each VMM's log and return its released memory, which is too slow for every sample."""
    released_mib = {}
    for vm in vms:
        logs.trim(vm)
        with suppress(FileNotFoundError, ProcessLookupError):  # The VMM has just exited.
            released_mib[vm.id] = released_bytes(vm) // limits.MIB
    return released_mib


def _measure(vms: list[Vm], released_mib: dict[str, int]) -> dict[str, VmFootprint]:
    footprints = {}
    for vm in vms:
        with suppress(FileNotFoundError, ProcessLookupError):  # The VMM has just exited.
            pids = vm.cgroup.pids()
            traffic_mib = sum(map(disk_traffic_bytes, pids)) // limits.MIB
            footprints[vm.id] = VmFootprint(
                allocated_mib=vm.size.memory_mib,
                memory_mib=min(vm.size.memory_mib, sum(map(written_bytes, pids)) // limits.MIB),
                disk_mib=min(
                    vm.disk_bytes // limits.MIB, max(traffic_mib, _growth_of_disk_mib(vm))
                ),
                disk_traffic_mib=traffic_mib,
                released_mib=released_mib.get(vm.id, 0),
            )
    return footprints


def _growth_of_disk_mib(vm: Vm) -> int:
    """Return how much the root disk has grown, including before the VM's last restore."""
    own, base = (vm.jail / ROOT_DISK_FILE).lstat(), (vm.folder / BASE_DISK_FILE).stat()
    return (own.st_blocks - base.st_blocks) * _BLOCK_BYTES // limits.MIB
