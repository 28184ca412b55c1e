"""Pausing and saving one VM, while its record tracks whether the guest's disks are flushed."""

from functools import partial
from pathlib import Path

from fireyard.model.errors import Code, ConflictError
from fireyard.model.snapshots import Captured, CaptureRequest
from fireyard.worker.agent.quiesce import LostWritesError
from fireyard.worker.machines import Machines
from fireyard.worker.sandboxes.live_vm import LiveVm
from fireyard.worker.sandboxes.records import RecordKeeper
from fireyard.worker.storage.manifests import BaseManifest, SnapshotManifest
from fireyard.worker.vmm import drives, jail
from fireyard.worker.vmm.vm import Vm


class VmSaver:
    """The operations that quiesce a guest first. The caller runs only one at a time."""

    def __init__(self, vm: Vm, machines: Machines, live: LiveVm, records: RecordKeeper) -> None:
        self._vm = vm
        self._machines = machines
        self._live = live
        self._records = records

    async def pause(self) -> None:
        """Pause the VM whatever its guest does. A later save completes a flush that fails here."""
        async with self._live.thawing_on_error():
            await self._pause_quiesced(await self._quiesce(flushes=True, is_required=False))

    async def capture(self, request: CaptureRequest, destination: Path) -> None:
        """Save a snapshot and its manifest into the new folder `destination`."""

        def describe(is_unflushed: bool, folder: Path) -> None:
            jail.link_boot_snapshot(self._vm.folder, folder)
            base = BaseManifest.read(folder)
            traits = self._machines.traits(self._vm, base.guest_bundle)
            captured = Captured(
                id=request.snapshot_id,
                base_id=base.id,
                traits=traits,
                volumes=drives.versions_in(folder),
                is_unflushed=is_unflushed,
                has_lost_writes=self._records.record.has_lost_writes,
            )
            SnapshotManifest(captured=captured, parent=self._records.record.parent).write(folder)

        # A snapshot id must never be reused for a later state.
        if self._records.record.last_snapshot == request.snapshot_id:
            raise ConflictError(Code.STALE_GENERATION, "That snapshot was already taken.")
        async with self._machines.reserve_disk_for_save(self._vm), self._live.thawing_on_error():
            is_flushed = await self._quiesce_for(request)
            if request.stays_paused:
                await self._pause_quiesced(is_flushed)
            describing = partial(describe, request.is_durable and not is_flushed)
            await self._machines.snapshot(self._vm, self._live.channel, destination, describing)
        parent = request.snapshot_id if request.is_step else self._records.record.parent
        await self._records.write(last_snapshot=request.snapshot_id, parent=parent)

    async def save_for_hibernation(self, destination: Path) -> None:
        """Flush, pause and save the VM, and record it as hibernated. On failure it runs on."""
        async with self._machines.reserve_disk_for_save(self._vm), self._live.thawing_on_error():
            await self._quiesce(flushes=True, is_required=True)
            try:
                await self._machines.driver.pause(self._vm)
                await self._machines.snapshot(self._vm, None, destination)
                await self._records.write(status="parked", is_flushed=True)
            except BaseException:
                await self._machines.set_paused(self._vm, self._records.record.is_paused)
                raise

    async def _pause_quiesced(self, is_flushed: bool) -> None:
        if self._live.channel:
            await self._records.write(is_paused=True, is_flushed=False)
        await self._live.pause()
        await self._records.write_eventually(is_flushed=is_flushed)

    async def _quiesce_for(self, request: CaptureRequest) -> bool:
        """Like `_quiesce`. Linux reports a lost write once, so that report is kept for a user."""
        reports_loss = request.is_durable and not (request.is_automatic or request.is_forced)
        if reports_loss and (loss := self._records.record.unreported_loss):
            await self._records.write_eventually(unreported_loss=None)
            raise LostWritesError(loss)
        try:
            return await self._quiesce(request.is_durable, not request.is_forced)
        except LostWritesError as error:
            if request.is_automatic:
                await self._records.write_eventually(unreported_loss=str(error))
            raise

    async def _quiesce(self, flushes: bool, is_required: bool) -> bool:
        """Prepare the guest for a snapshot, and return whether its disks are flushed."""
        is_paused = self._live.channel is None
        if is_paused and (self._records.record.is_flushed or not is_required):
            return self._records.record.is_flushed
        is_flushed = await self._live.quiesce(flushes, is_required) and flushes
        if is_paused:
            await self._records.write_eventually(is_flushed=is_flushed)
        return is_flushed
