"""What a sandbox's VM is restored from: its template's base, a snapshot, or a snapshot's disk."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fireyard.model.hosts import Placement
from fireyard.model.ids import new_id
from fireyard.model.volumes import Drive
from fireyard.system.threads import in_thread
from fireyard.worker.base_snapshots import BaseSnapshots
from fireyard.worker.storage.snapshots import Snapshots
from fireyard.worker.vmm import drives
from fireyard.worker.vmm.vm import ROOT_DISK_FILE, Vm


@dataclass(frozen=True)
class Origins:
    bases: BaseSnapshots
    snapshots: Snapshots

    @asynccontextmanager
    async def open(self, placement: Placement) -> AsyncIterator[Path]:
        release, size, restore = placement.release, placement.size, placement.restore
        if restore is None:
            yield await self.bases.get(release, size)
            return
        async with self.snapshots.fetched(restore.source, release) as snapshot:
            if not restore.from_disk:
                yield snapshot
                return
            async with self.bases.booted_from(snapshot / ROOT_DISK_FILE, release, size) as booted:
                yield booted

    async def load_volumes(self, vm: Vm, placement: Placement) -> list[Drive]:
        """Returns those that are then to be mounted. A snapshot's memory has them mounted."""
        if placement.restore and not placement.restore.from_disk:
            return []
        for slot, drive in enumerate(placement.drives):
            version, blank_mib = drive.version or new_id(), not drive.version and drive.size_mib
            async with self.snapshots.volume(version, blank_mib) as image:
                await in_thread(partial(drives.load, vm, slot, version, image))
        return placement.drives
