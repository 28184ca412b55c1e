"""What a sandbox's VM is restored from: its template's base, a snapshot, or a snapshot's disk."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from fireyard.model.errors import Code, ConflictError
from fireyard.model.hosts import StartVmRequest
from fireyard.model.ids import new_id
from fireyard.model.volumes import Drive
from fireyard.system.threads import in_thread
from fireyard.worker.base_snapshots import BaseSnapshots
from fireyard.worker.storage.snapshots import Snapshots
from fireyard.worker.vmm import drives
from fireyard.worker.vmm.vm import ROOT_DISK_FILE, Vm


class Origins:
    """The boots and transfers that a start waits for."""

    def __init__(self, bases: BaseSnapshots, snapshots: Snapshots) -> None:
        self._bases = bases
        self._snapshots = snapshots
        self._is_abandoned = False
        self._waits: set[asyncio.Timeout] = set()

    def for_one_sandbox(self) -> "Origins":
        """Return an instance that can be abandoned without affecting other sandboxes."""
        return Origins(self._bases, self._snapshots)

    def abandon(self) -> None:
        """Fail the start's present and future waits, because the sandbox is being removed."""
        if not self._is_abandoned:
            self._is_abandoned = True
            for wait in self._waits:
                wait.reschedule(0)

    @asynccontextmanager
    async def open(self, placement: StartVmRequest) -> AsyncIterator[Path]:
        async with AsyncExitStack() as held:
            async with self._until_abandoned():
                origin = await self._prepare(placement, held)
            yield origin

    async def load_volumes(self, vm: Vm, placement: StartVmRequest) -> list[Drive]:
        """Returns those that are then to be mounted. A snapshot's memory has them mounted."""
        if placement.restore and not placement.restore.from_disk:
            return []
        tenant = placement.organisation_id
        for slot, drive in enumerate(placement.drives):
            version, blank_mib = drive.version or new_id(), not drive.version and drive.size_mib
            async with (
                self._until_abandoned(),
                self._snapshots.volume(version, tenant, blank_mib) as image,
            ):
                await in_thread(partial(drives.load, vm, slot, version, image))
        return placement.drives

    async def _prepare(self, placement: StartVmRequest, held: AsyncExitStack) -> Path:
        release, size, restore = placement.release, placement.size, placement.restore
        tenant = placement.organisation_id
        template = partial(self._snapshots.template_disk, release, tenant)
        if restore is None:
            return await self._bases.get(release, size, tenant, template)
        fetched = self._snapshots.fetched(restore.source, release, tenant)
        snapshot = await held.enter_async_context(fetched)
        if not restore.from_disk:
            return snapshot
        disk = snapshot / ROOT_DISK_FILE
        booted = self._bases.booted_from(disk, await template(), release, size, tenant)
        return await held.enter_async_context(booted)

    @asynccontextmanager
    async def _until_abandoned(self) -> AsyncIterator[None]:
        """Cancel the block when `abandon` is called, by making a timeout expire."""
        try:
            async with asyncio.timeout(0 if self._is_abandoned else None) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.remove(wait)
        except TimeoutError:
            if not self._is_abandoned:
                raise
            detail = "The sandbox was removed before it started."
            raise ConflictError(Code.STALE_GENERATION, detail) from None
