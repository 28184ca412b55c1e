"""One sandbox's VM on this host, through each step of its life."""

import asyncio
import logging
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Literal

from fireyard.model.errors import Code, ConflictError, UnavailableError
from fireyard.model.gateway import EgressSettings
from fireyard.model.hosts import StartVmRequest, VmReport
from fireyard.model.snapshots import Captured, CaptureRequest
from fireyard.system.files import remove_tree
from fireyard.system.hardware import boot_id
from fireyard.system.programs import HostError
from fireyard.system.threads import in_thread
from fireyard.worker.gateway_link import GatewayLink
from fireyard.worker.live_vm import PAUSED, LiveVm
from fireyard.worker.machines import Machines
from fireyard.worker.origins import Origins
from fireyard.worker.quiesce import QuiesceError, refresh
from fireyard.worker.records import RecordKeeper, VmRecord
from fireyard.worker.storage.manifests import BaseManifest, SnapshotManifest
from fireyard.worker.vmm import drives, jail
from fireyard.worker.vmm.vm import VmmError

log = logging.getLogger(__name__)

_FAULTS = (VmmError, HostError, OSError, subprocess.CalledProcessError)


class HostedSandbox:
    """Carries out control's requests for one sandbox, one at a time, and keeps its record."""

    def __init__(
        self, sandbox_id: str, record: VmRecord, machines: Machines, gateway: GatewayLink
    ) -> None:
        self._machines = machines
        self._gateway = gateway
        self.vm = machines.locate(
            sandbox_id, record.size, record.uid, record.vmm_version, record.largest_volume_mib
        )
        self._parked_snapshot = self.vm.folder / "parked"
        self._has_vm = False
        self._records = RecordKeeper(record, self.vm.folder)
        self._live = LiveVm(
            self.vm, machines, partial(self._records.write_eventually, has_lost_writes=True)
        )
        self._fault: str | None = None
        self._why_still_parked: str | None = None
        self._changing = asyncio.Lock()
        self._are_volumes_final = False

    @property
    def record(self) -> VmRecord:
        return self._records.record

    @property
    def holds_memory(self) -> bool:
        return self.record.status != "stopped"

    @property
    def is_unflushed(self) -> bool:
        """Whether the volumes that `detach_volumes` gave may lack some of the guest's writes."""
        if self.record.status != "parked" and self.record.host_boot != boot_id():
            return True
        return VmRecord.is_in(self.vm.folder) and not self.record.is_flushed

    def report(self) -> VmReport:
        fault = self._find_fault()
        status: Literal["starting", "running", "broken", "stopped"]
        if self.record.status == "stopped":
            status = "stopped"
        elif fault:
            status = "broken"
        else:
            status = "running" if self._has_vm else "starting"
        record = self.record
        return VmReport(
            generation=record.generation, status=status, reason=fault, is_spare=record.is_spare
        )

    def catch_up_record(self) -> None:
        self._records.catch_up()

    async def start(self, placement: StartVmRequest, origins: Origins) -> None:
        """Restore the VM, unless that is already done."""
        async with self._changing:
            if not (self._has_vm or self._fault) and self.record.status == "running":
                try:
                    await self._restore(placement, origins)
                    if placement.stays_paused:
                        await self._pause()
                    self.record.write(self.vm.folder)
                    self._has_vm = True
                    await self._gateway.attach(self.vm, self.record.egress)
                except _FAULTS as error:
                    log.error("sandbox %s did not start: %s", self.vm.id, error)
                    await self._halt(f"The VM did not start: {error}")
            self._require_vm()

    async def adopt(self) -> None:
        """Take over from an earlier worker."""
        if self.record.status == "parked":
            await self._unpark()
        elif self.record.status == "running":
            self._has_vm = True
            await self._machines.settle(self.vm, self.record.is_paused)
            if not self.record.is_paused:
                self._live.channel = self._machines.adopt(self.vm)
                refresh(self._live.channel)  # The earlier worker may have left the guest frozen.
        if self._has_vm:
            await self._gateway.attach(self.vm, self.record.egress)

    async def relay(self, message: bytes) -> bytes:
        self._require_vm()
        if self._live.channel is None:
            raise ConflictError(Code.SANDBOX_ASLEEP, PAUSED)
        return await self._live.channel.relay(message)

    async def set_egress(self, settings: EgressSettings, stays_spare: bool = False) -> int:
        """Returns the version that is then in force, which may be a later one."""
        if settings.version >= self.record.egress.version:
            is_spare = self.record.is_spare and stays_spare
            self._records.change(egress=settings, is_spare=is_spare)
            if self._has_vm:
                await self._gateway.attach(self.vm, settings)
            if self._has_vm or self.record.status == "parked":
                self.record.write(self.vm.folder)
        version = self.record.egress.version
        await self._gateway.require_in_force(self.vm.id)
        return version

    async def pause(self, sequence: int) -> None:
        async with self._obeying(sequence, "paused"):
            await self._pause()

    async def unpause(self, sequence: int) -> None:
        async with self._obeying(sequence, "resumed"):
            if self._live.channel is None:
                self._records.write_eventually(is_flushed=False)
                await self._live.unpause()
                self._records.write_eventually(is_paused=False)

    async def capture(self, sequence: int, order: CaptureRequest, destination: Path) -> Captured:
        def describe(is_unflushed: bool, folder: Path) -> None:
            jail.link_base(self.vm.folder, folder)
            base = BaseManifest.read(folder)
            traits = self._machines.traits(self.vm, base.guest_bundle)
            captured = Captured(
                id=order.snapshot_id,
                base_id=base.id,
                traits=traits,
                volumes=drives.versions_in(folder),
                is_unflushed=is_unflushed,
                has_lost_writes=self.record.has_lost_writes,
            )
            SnapshotManifest(captured=captured).write(folder)

        # Once taken, a snapshot stands, whatever has become of the VM.
        if destination.exists() and self._find_fault():
            return SnapshotManifest.read(destination).captured
        async with self._obeying(sequence, "saved"):
            if not destination.exists():
                # An id must never come to mean a second moment.
                if self.record.last_snapshot == order.snapshot_id:
                    raise ConflictError(Code.STALE_GENERATION, "That snapshot was already taken.")
                async with self._machines.room_to_save(self.vm), self._live.thawing_on_error():
                    is_flushed = await self._quiesce(order.is_durable, not order.is_forced)
                    if order.stays_paused:
                        await self._pause_quiesced(is_flushed)
                    describing = partial(describe, order.is_durable and not is_flushed)
                    await self._machines.snapshot(
                        self.vm, self._live.channel, destination, describing
                    )
                self._records.write(last_snapshot=order.snapshot_id)
            return SnapshotManifest.read(destination).captured

    async def hold(self) -> None:
        """Stop its processors without a word to anyone. Calls to it wait."""
        if self._changing.locked():
            self._live.hurry_flush()
            return
        async with self._changing:
            await self._live.hold()

    async def let_go(self) -> None:
        if self._live.is_held and not self._changing.locked():
            async with self._changing:
                await self._live.let_go()

    async def park(self) -> None:
        """Save the VM on this host's disk and end it. The next worker to start resumes it."""
        async with self._changing:
            if not self._has_vm or self._find_fault():
                return
            await asyncio.to_thread(remove_tree, self._parked_snapshot)
            async with self._machines.room_to_save(self.vm), self._live.thawing_on_error():
                await self._quiesce(flushes=True, is_required=True)
                try:
                    await self._machines.driver.pause(self.vm)
                    await self._machines.snapshot(self.vm, None, self._parked_snapshot)
                    self._records.write(status="parked", is_flushed=True)
                except BaseException:
                    await self._machines.settle(self.vm, self.record.is_paused)
                    raise
            await self._halt("The VM is parked.")
            await asyncio.to_thread(jail.empty, self.vm)

    async def stop(self) -> None:
        """End the VM and keep its disk."""
        self._live.hurry_flush(at_once=True)
        async with self._changing:
            await self._halt("The VM was stopped.")
            if not VmRecord.is_in(self.vm.folder):  # Its volumes were never all there.
                drives.forget_all(self.vm)
            self._records.write(status="stopped")

    async def detach_volumes(self) -> Path | None:
        """Flush and end the VM. Return the folder with its volumes, if it ever ran.

        If the guest does not flush, this raises and the VM stays alive for another attempt.
        """
        async with self._changing:
            if self.record.status == "parked":
                return self._parked_snapshot
            if not VmRecord.is_in(self.vm.folder) or self.record.host_boot != boot_id():
                return None
            if not self._are_volumes_final:
                is_flushed = self.record.is_flushed or await self._flush_to_detach()
                await self._halt("The VM was stopped.")
                self._records.write_eventually(status="stopped", is_flushed=is_flushed)
                await in_thread(lambda: drives.note_changes(self.vm))
                self._are_volumes_final = True
            return self.vm.folder

    async def destroy(self) -> None:
        self._live.hurry_flush(at_once=True)
        async with self._changing:
            await self._halt("The sandbox was deleted.")
            await self._machines.destroy(self.vm.id)

    @asynccontextmanager
    async def _obeying(self, sequence: int, done: str) -> AsyncIterator[None]:
        """Orders may be repeated, and may overtake each other."""
        async with self._changing:
            if sequence < self.record.sequence:
                raise ConflictError(Code.STALE_GENERATION, "A later order has been carried out.")
            self._require_vm()
            if self.record.is_spare:
                self._records.write_eventually(is_spare=False)
            self._records.change(sequence=sequence)
            try:
                yield
            except _FAULTS as error:
                self._require_vm()
                detail = f"The VM could not be {done}: {error}."
                if isinstance(error, QuiesceError) and not self.record.has_lost_writes:
                    detail += " The sandbox is as it was. Check its disk activity, and try again."
                raise UnavailableError(Code.STORAGE_FAILED, detail) from error

    async def _restore(self, placement: StartVmRequest, origins: Origins) -> None:
        is_new = not (placement.restore and placement.restore.is_continuation)
        if self._live.channel:  # An earlier attempt could not fetch a volume.
            self._live.channel.close("The VM did not start.")
            await self._machines.stop(self.vm.id)
        async with origins.open(placement) as origin:
            to_warm = placement.release if placement.is_spare and not placement.restore else None
            self._live.channel = channel = await self._machines.restore(
                self.vm, origin, is_new, to_warm
            )
        for slot, drive in enumerate(await origins.load_volumes(self.vm, placement)):
            await self._machines.mount(self.vm, channel, slot, drive, placement.release.user)

    async def _pause(self) -> None:
        """Pause the VM whatever its guest does. A later save completes a flush that fails here."""
        async with self._live.thawing_on_error():
            await self._pause_quiesced(await self._quiesce(flushes=True, is_required=False))

    async def _pause_quiesced(self, is_flushed: bool) -> None:
        if self._live.channel:
            self._records.write(is_paused=True, is_flushed=False)
        await self._live.pause()
        self._records.write_eventually(is_flushed=is_flushed)

    async def _quiesce(self, flushes: bool, is_required: bool) -> bool:
        """Prepare the guest for a snapshot, and return whether its disks are flushed."""
        is_paused = self._live.channel is None
        if is_paused and (self.record.is_flushed or not is_required):
            return self.record.is_flushed
        is_flushed = await self._live.quiesce(flushes, is_required) and flushes
        if is_paused:
            self._records.write_eventually(is_flushed=is_flushed)
        return is_flushed

    async def _flush_to_detach(self) -> bool:
        """Return whether the guest flushed. Raise if it has not, but still may."""
        if not self._has_vm or self._find_fault():
            return False
        began_at = self.record.detach_began_at or time.time()
        self._records.write_eventually(detach_began_at=began_at)
        seconds_left = began_at + self._machines.tuning.delete_flush_seconds - time.time()
        try:
            await self._live.flush(is_brief=seconds_left <= 0)
        except VmmError as error:
            if seconds_left <= 0 or self._find_fault():
                log.warning("ending sandbox %s, although %s", self.vm.id, error)
                return False
            await self._gateway.detach(self.vm.id)
            detail = (
                f"The sandbox's volumes are not saved yet: {error}. Its VM is kept, with no "
                "network, so that the flush can finish. Try again."
            )
            raise UnavailableError(Code.STORAGE_FAILED, detail) from error
        return True

    async def _unpark(self) -> None:
        try:
            await self._machines.stop(self.vm.id)  # An earlier attempt may have been cut off.
            self._live.channel = await self._machines.restore(
                self.vm, self._parked_snapshot, as_new_sandbox=False
            )
            if self.record.is_paused:
                await self._pause()
            is_flushed = self.record.is_paused and self.record.is_flushed
            self._records.write(status="running", host_boot=boot_id(), is_flushed=is_flushed)
        except _FAULTS as error:
            if self._live.channel:
                self._live.channel.close("The VM did not resume.")
                self._live.channel = None
            # The cause may pass, and the snapshot is the only copy, so it stays parked.
            log.error("sandbox %s did not resume: %s", self.vm.id, error)
            self._why_still_parked = f"The sandbox is saved, but did not resume: {error}"
            await self._machines.stop(self.vm.id)
        else:
            self._has_vm = True
            await asyncio.to_thread(remove_tree, self._parked_snapshot)

    async def _halt(self, reason: str) -> None:
        self._fault = self._find_fault() or reason
        self._has_vm = False
        if self._live.channel:
            self._live.channel.close(reason)
        await self._gateway.detach(self.vm.id)
        await self._machines.stop(self.vm.id)

    def _find_fault(self) -> str | None:
        return self._fault if self._fault or not self._has_vm else self._live.find_fault()

    def _require_vm(self) -> None:
        if self._why_still_parked and not self._fault:
            raise ConflictError(Code.SANDBOX_NOT_RESUMED, self._why_still_parked)
        if (fault := self._find_fault()) or not self._has_vm:
            raise ConflictError(Code.SANDBOX_FAILED, fault or "The VM is not running.")
