"""What a sandbox's VM is restored from: a boot snapshot, a saved snapshot, or a snapshot's disk."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from fireyard.model.errors import Code, ConflictError
from fireyard.model.hosts import StartVmRequest
from fireyard.model.ids import new_id
from fireyard.model.volumes import Drive
from fireyard.serving import phases
from fireyard.system.threads import in_thread
from fireyard.worker.agent.channel import GuestChannel
from fireyard.worker.boot.snapshots import BootSnapshots
from fireyard.worker.storage.transfers import Requester
from fireyard.worker.storage.wiring import HostStorage
from fireyard.worker.vmm import drives
from fireyard.worker.vmm.vm import ROOT_DISK_FILE, Vm


class RestoreSources:
    """Prepares the snapshot and volumes that a start needs, by booting or downloading."""

    def __init__(self, boot_snapshots: BootSnapshots, storage: HostStorage) -> None:
        self._boot_snapshots = boot_snapshots
        self._storage = storage
        self._is_abandoned = False
        self._waits: set[asyncio.Timeout] = set()

    def for_one_sandbox(self) -> "RestoreSources":
        """Return an instance that can be abandoned without affecting other sandboxes."""
        return RestoreSources(self._boot_snapshots, self._storage)

    def abandon(self) -> None:
        """Fail the start's present and future waits, because the sandbox is being removed."""
        if not self._is_abandoned:
            self._is_abandoned = True
            for wait in self._waits:
                wait.reschedule(0)

    @asynccontextmanager
    async def open(self, request: StartVmRequest) -> AsyncIterator[Path]:
        """Yield the folder of the snapshot to restore, which stays for the block."""
        async with AsyncExitStack() as stack:
            async with self._until_abandoned():
                snapshot = await self._prepare(request, stack)
            yield snapshot

    async def replace_root(self, vm: Vm, channel: GuestChannel, request: StartVmRequest) -> None:
        """Give a generic VM the request's template disk, downloading the disk if necessary."""
        async with self._until_abandoned():
            disk = await self._fetch_disk(request)
        phases.end("download")
        await self._boot_snapshots.replace_root(vm, channel, request, disk)

    async def load_volumes(self, vm: Vm, request: StartVmRequest) -> list[Drive]:
        """Put the volumes on the VM's drives, and return the volumes that the guest must mount.

        A VM that is restored with its memory already has its volumes mounted.
        """
        if request.restore and not request.restore.from_disk:
            return []
        requester = Requester(request.organisation_id)
        for slot, drive in enumerate(request.drives):
            version, blank_mib = drive.version or new_id(), not drive.version and drive.size_mib
            async with (
                self._until_abandoned(),
                self._storage.volumes.image(version, requester, blank_mib) as image,
            ):
                await in_thread(partial(drives.load, vm, slot, version, image))
                if drive.version and not request.restore:
                    drives.keep_first_image(vm, slot, version, image)
        return request.drives

    async def _fetch_disk(self, request: StartVmRequest) -> Path:
        requester = Requester(request.organisation_id)
        return await self._storage.templates.get(request.release.disk_sha256, requester)

    async def _prepare(self, request: StartVmRequest, stack: AsyncExitStack) -> Path:
        template, size, restore = request.release, request.size, request.restore
        tenant = request.organisation_id
        if restore is None:
            disk = partial(self._fetch_disk, request)
            return await self._boot_snapshots.get_generic_or_own(template, size, disk, tenant)
        fetched = self._storage.snapshots.fetched(restore.source, template, tenant)
        snapshot = await stack.enter_async_context(fetched)
        phases.end("download")
        if not restore.from_disk:
            return snapshot
        booted = self._boot_snapshots.booted_from(snapshot / ROOT_DISK_FILE, template, size, tenant)
        return await stack.enter_async_context(booted)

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
