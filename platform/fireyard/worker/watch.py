"""Measuring what guests use. If that is nearly all there is, those that still grow are held.

Control relieves a host by moving or suspending sandboxes. Holding them gives it the time, and
needs neither control nor the database.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress

from fireyard.model import limits
from fireyard.model.hosts import HostUsage
from fireyard.system.btrfs import Volume
from fireyard.worker.metrics import note_usage
from fireyard.worker.pressure import Budget, Footprint, assess, has_grown
from fireyard.worker.sandbox import HostedSandbox
from fireyard.worker.vmm import logs
from fireyard.worker.vmm.pages import disk_traffic_bytes, released_bytes, written_bytes
from fireyard.worker.vmm.vm import BASE_DISK_FILE, ROOT_DISK_FILE, Vm

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 0.5
_INSPECTION_SECONDS = 10
_BLOCK_BYTES = 512


class UsageWatch:
    def __init__(
        self, sandboxes: Mapping[str, HostedSandbox], volume: Volume, budget: Budget
    ) -> None:
        self.usage = HostUsage()
        self._sandboxes = sandboxes
        self._volume = volume
        self._budget = budget
        self._before_critical: dict[str, Footprint] = {}
        self._released_mib: dict[str, int] = {}
        self._next_inspection = 0.0

    async def run(self) -> None:
        while True:
            try:
                await self._sample()
            except OSError as error:
                log.warning("cannot measure this host: %s", error)
            await asyncio.sleep(_SAMPLE_SECONDS)

    async def _sample(self) -> None:
        resident = [sandbox for sandbox in self._sandboxes.values() if sandbox.holds_memory]
        if time.monotonic() >= self._next_inspection:
            running = [sandbox.vm for sandbox in resident if sandbox.report().status == "running"]
            self._released_mib = await asyncio.to_thread(_inspect, running)
            self._next_inspection = time.monotonic() + _INSPECTION_SECONDS
        vms = [sandbox.vm for sandbox in resident]
        footprints = await asyncio.to_thread(_measure, vms, self._released_mib)
        room = self._volume.room()
        usage = assess(footprints, room, self._budget)
        note_usage(usage, room, len(resident))
        if usage.pressure != self.usage.pressure:
            log.warning("pressure is now %s (%s)", usage.pressure, usage.short_of or "relieved")
        self.usage = usage
        if usage.pressure != "critical":
            self._before_critical = footprints
            await asyncio.gather(*(sandbox.let_go() for sandbox in resident))
            return
        growing = [
            sandbox
            for sandbox in resident
            if (now := footprints.get(sandbox.vm.id))
            and has_grown(self._before_critical.setdefault(sandbox.vm.id, now), now, usage.short_of)
        ]
        await asyncio.gather(*(sandbox.hold() for sandbox in growing))


def _inspect(vms: list[Vm]) -> dict[str, int]:
    """Trim each VMM's log and return its released memory, which is too slow for every sample."""
    released_mib = {}
    for vm in vms:
        logs.trim(vm)
        with suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            released_mib[vm.id] = released_bytes(vm) // limits.MIB
    return released_mib


def _measure(vms: list[Vm], released_mib: dict[str, int]) -> dict[str, Footprint]:
    footprints = {}
    for vm in vms:
        with suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            pids = vm.cgroup.pids()
            traffic_mib = sum(map(disk_traffic_bytes, pids)) // limits.MIB
            footprints[vm.id] = Footprint(
                promised_mib=vm.size.memory_mib,
                memory_mib=min(vm.size.memory_mib, sum(map(written_bytes, pids)) // limits.MIB),
                disk_mib=min(vm.size.disk_mib, max(traffic_mib, _growth_of_disk_mib(vm))),
                disk_traffic_mib=traffic_mib,
                released_mib=released_mib.get(vm.id, 0),
            )
    return footprints


def _growth_of_disk_mib(vm: Vm) -> int:
    """Unlike its VMM's traffic, this includes what it wrote before it was last restored."""
    own, base = (vm.jail / ROOT_DISK_FILE).lstat(), (vm.folder / BASE_DISK_FILE).stat()
    return (own.st_blocks - base.st_blocks) * _BLOCK_BYTES // limits.MIB
