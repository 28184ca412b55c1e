"""One sandbox's VM on this host, through each step of its life."""

import asyncio
import logging
import subprocess
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Literal

from fireyard.model.errors import Code, ConflictError, UnavailableError
from fireyard.model.gateway import EgressSettings
from fireyard.model.hosts import Placement, VmReport
from fireyard.model.snapshots import Capture, Captured
from fireyard.system.files import remove_tree
from fireyard.system.hardware import boot_id
from fireyard.system.programs import HostError
from fireyard.system.threads import in_thread
from fireyard.worker.channel import GuestChannel
from fireyard.worker.gateway_link import GatewayLink
from fireyard.worker.machines import Machines
from fireyard.worker.origins import Origins
from fireyard.worker.records import VmRecord
from fireyard.worker.storage.manifests import BaseManifest, SnapshotManifest
from fireyard.worker.vmm import drives, jail
from fireyard.worker.vmm.vm import VmmError

log = logging.getLogger(__name__)

_FAULTS = (VmmError, HostError, OSError, subprocess.CalledProcessError)


class HostedSandbox:
    """It has a channel exactly while its VM is meant to be running."""

    def __init__(
        self, sandbox_id: str, record: VmRecord, machines: Machines, gateway: GatewayLink
    ) -> None:
        self.record = record
        self._machines = machines
        self._gateway = gateway
        self.vm = machines.locate(
            sandbox_id, record.size, record.uid, record.vmm_version, record.largest_volume_mib
        )
        self._parked_snapshot = self.vm.folder / "parked"
        self._has_vm = False
        self._is_record_behind = False
        self._channel: GuestChannel | None = None
        self._fault: str | None = None
        self._why_still_parked: str | None = None
        self._changing = asyncio.Lock()
        self._hold: ExitStack | None = None
        self._are_volumes_final = False

    @property
    def holds_memory(self) -> bool:
        return self.record.status != "stopped"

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
        if self._is_record_behind:
            with suppress(OSError):
                self._note()
                self._is_record_behind = False

    async def start(self, placement: Placement, origins: Origins) -> None:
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
                self._channel = self._machines.adopt(self.vm)
        if self._has_vm:
            await self._gateway.attach(self.vm, self.record.egress)

    async def relay(self, message: bytes) -> bytes:
        self._require_vm()
        if self._channel is None:
            raise _asleep()
        return await self._channel.relay(message)

    async def set_egress(self, settings: EgressSettings, stays_spare: bool = False) -> int:
        """Returns the version that is then in force, which may be a later one."""
        if settings.version >= self.record.egress.version:
            is_spare = self.record.is_spare and stays_spare
            self.record = self.record.model_copy(update={"egress": settings, "is_spare": is_spare})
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
            if self._channel is None:
                await self._machines.driver.resume(self.vm)
                channel = self._machines.adopt(self.vm)
                await self._machines.correct_clock(channel)
                self._channel = channel
                self._note_eventually(is_paused=False)

    async def capture(self, sequence: int, order: Capture, destination: Path) -> Captured:
        def describe(folder: Path) -> None:
            jail.link_base(self.vm.folder, folder)
            base = BaseManifest.read(folder)
            traits = self._machines.traits(self.vm, base.guest_bundle)
            volumes = drives.versions_in(folder)
            captured = Captured(
                id=order.snapshot_id, base_id=base.id, traits=traits, volumes=volumes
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
                with self._machines.room_to_save(self.vm):
                    if order.stays_paused:
                        await self._pause()
                    elif order.is_durable and not await self._flush() and self._has_volumes:
                        raise VmmError("its guest did not write out its volumes")
                    try:
                        await self._machines.snapshot(self.vm, self._channel, destination, describe)
                    finally:
                        await self._let_go()  # Saving it may have let it run again.
                self._note(last_snapshot=order.snapshot_id)
            return SnapshotManifest.read(destination).captured

    async def hold(self) -> None:
        """Stop its processors without a word to anyone. Calls to it wait."""
        if self._changing.locked():
            return
        async with self._changing:
            if self._channel and not self._hold:
                log.warning("holding sandbox %s", self.vm.id)
                self._hold = ExitStack()
                self._hold.enter_context(self._channel.excusing_silence())
                await self._machines.settle(self.vm, is_paused=True)

    async def let_go(self) -> None:
        if self._hold and not self._changing.locked():
            async with self._changing:
                await self._let_go()

    async def park(self) -> None:
        """Save the VM on this host's disk and end it. The next worker to start resumes it."""
        async with self._changing:
            if not self._has_vm or self._find_fault():
                return
            await asyncio.to_thread(remove_tree, self._parked_snapshot)
            if self._has_volumes:
                await self._flush()
            await self._machines.driver.pause(self.vm)
            try:
                await self._machines.snapshot(self.vm, None, self._parked_snapshot)
                self._note(status="parked")
            except BaseException:
                await self._machines.settle(self.vm, self.record.is_paused)
                raise
            await self._halt("The VM is parked.")
            await asyncio.to_thread(jail.empty, self.vm)

    async def stop(self) -> None:
        """End the VM and keep its disk."""
        async with self._changing:
            await self._halt("The VM was stopped.")
            if not VmRecord.is_in(self.vm.folder):  # Its volumes were never all there.
                drives.forget_all(self.vm)
            self._note(status="stopped")

    async def detach_volumes(self) -> Path | None:
        """End the VM. Returns the folder with its volumes as they were left, if it ever ran."""
        async with self._changing:
            if self.record.status == "parked":
                return self._parked_snapshot
            if not VmRecord.is_in(self.vm.folder) or self.record.host_boot != boot_id():
                return None
            if not self._are_volumes_final:
                if not self._find_fault():
                    await self._flush()
                await self._halt("The VM was stopped.")
                self._note_eventually(status="stopped")
                await in_thread(lambda: drives.note_changes(self.vm))
                self._are_volumes_final = True
            return self.vm.folder

    async def destroy(self) -> None:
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
                self._note_eventually(is_spare=False)
            self.record = self.record.model_copy(update={"sequence": sequence})
            try:
                async with self._machines.in_good_time(self.vm):
                    yield
            except _FAULTS as error:
                self._require_vm()
                detail = f"The VM could not be {done}: {str(error) or 'it took too long'}."
                raise UnavailableError(Code.STORAGE_FAILED, detail) from error

    async def _restore(self, placement: Placement, origins: Origins) -> None:
        is_new = not (placement.restore and placement.restore.is_continuation)
        if self._channel:  # An earlier attempt could not fetch a volume.
            self._channel.close("The VM did not start.")
            await self._machines.stop(self.vm.id)
        async with origins.open(placement) as origin:
            to_warm = placement.release if placement.is_spare and not placement.restore else None
            self._channel = channel = await self._machines.restore(self.vm, origin, is_new, to_warm)
        for slot, drive in enumerate(await origins.load_volumes(self.vm, placement)):
            await self._machines.mount(self.vm, channel, slot, drive, placement.release.user)

    async def _pause(self) -> None:
        if channel := self._channel:
            await self._flush()
            self._note(is_paused=True)
            self._end_hold()
            self._channel = None
            channel.close(_asleep().detail, Code.SANDBOX_ASLEEP)
        await self._machines.driver.pause(self.vm)

    @property
    def _has_volumes(self) -> bool:
        return bool(self.vm.largest_volume_mib)

    async def _flush(self) -> bool:
        """A held VM is let go for this only if it has volumes, which must do without memory."""
        if self._has_volumes:
            await self._let_go()
        return not self._channel or (
            not self._hold and await self._machines.flush(self.vm, self._channel)
        )

    async def _let_go(self) -> None:
        if self._hold and self._channel:
            self._end_hold()
            await self._machines.settle(self.vm, is_paused=False)
            await self._machines.correct_clock(self._channel)

    def _end_hold(self) -> None:
        if self._hold:
            self._hold.close()
            self._hold = None

    async def _unpark(self) -> None:
        try:
            await self._machines.stop(self.vm.id)  # An earlier attempt may have been cut off.
            self._channel = await self._machines.restore(
                self.vm, self._parked_snapshot, as_new_sandbox=False
            )
            if self.record.is_paused:
                await self._pause()
            self._note(status="running", host_boot=boot_id())
        except _FAULTS as error:
            if self._channel:
                self._channel.close("The VM did not resume.")
                self._channel = None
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
        if self._channel:
            self._channel.close(reason)
        await self._gateway.detach(self.vm.id)
        await self._machines.stop(self.vm.id)

    def _note(self, **changes: object) -> None:
        record = self.record.model_copy(update=changes)
        if self.vm.folder.exists():
            record.write(self.vm.folder)
        self.record = record

    def _note_eventually(self, **changes: object) -> None:
        """For what is already so, even if the disk is too full to say it."""
        self.record, self._is_record_behind = self.record.model_copy(update=changes), True
        self.catch_up_record()

    def _find_fault(self) -> str | None:
        if self._fault or not self._has_vm:
            return self._fault
        return (self._channel and self._channel.fault) or self._machines.find_fault(self.vm)

    def _require_vm(self) -> None:
        if self._why_still_parked and not self._fault:
            raise ConflictError(Code.SANDBOX_NOT_RESUMED, self._why_still_parked)
        if (fault := self._find_fault()) or not self._has_vm:
            raise ConflictError(Code.SANDBOX_FAILED, fault or "The VM is not running.")


def _asleep() -> ConflictError:
    return ConflictError(Code.SANDBOX_ASLEEP, "The VM is paused.")
