"""The lifecycle of one sandbox's VM on this host."""

import asyncio
import logging
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Literal

from fireyard.model import limits
from fireyard.model.errors import Code, ConflictError, GuestError, UnavailableError
from fireyard.model.gateway import EgressSettings
from fireyard.model.hosts import StartVmRequest, VmReport
from fireyard.model.snapshots import Captured, CaptureRequest
from fireyard.serving import phases
from fireyard.system.files import remove_tree
from fireyard.system.hardware import boot_id
from fireyard.system.programs import HostError
from fireyard.system.threads import in_thread
from fireyard.worker.agent.channel import GuestChannel
from fireyard.worker.agent.quiesce import LostWritesError, QuiesceError, refresh
from fireyard.worker.boot.root_disk import has_other_root
from fireyard.worker.egress.gateway_link import GatewayLink
from fireyard.worker.machines import Machines
from fireyard.worker.sandboxes.live_vm import PAUSED, LiveVm
from fireyard.worker.sandboxes.records import RecordKeeper, VmRecord
from fireyard.worker.sandboxes.restore_sources import RestoreSources
from fireyard.worker.sandboxes.saver import VmSaver
from fireyard.worker.storage.manifests import SnapshotManifest
from fireyard.worker.vmm import drives, jail
from fireyard.worker.vmm.vm import ROOT_DISK_FILE, VmmError

log = logging.getLogger(__name__)

_FAULTS = (VmmError, HostError, OSError, subprocess.CalledProcessError)


class SandboxVm:
    """Carries out control's requests for one sandbox, one at a time, and keeps its record."""

    def __init__(
        self, sandbox_id: str, record: VmRecord, machines: Machines, gateway: GatewayLink
    ) -> None:
        self._machines = machines
        self._gateway = gateway
        self.vm = machines.locate(
            sandbox_id, record.size, record.uid, record.vmm_version, record.largest_volume_mib
        )
        self._hibernation_snapshot = self.vm.folder / "parked"
        self._has_vm = False
        self._records = RecordKeeper(record, self.vm.folder)
        self._live = LiveVm(
            self.vm, machines, partial(self._records.write_eventually, has_lost_writes=True)
        )
        self._saver = VmSaver(self.vm, machines, self._live, self._records)
        self._fault: str | None = None
        self._why_still_hibernated: str | None = None
        self._lock = asyncio.Lock()
        self._are_volumes_final = False
        # The snapshot since which nothing has been asked of the VM or its guest.
        self._untouched_since: str | None = None

    @property
    def record(self) -> VmRecord:
        """The VM's current record."""
        return self._records.record

    @property
    def uses_memory(self) -> bool:
        """Whether the VM counts against the host's memory and sandbox slots."""
        return self.record.status != "stopped"

    @property
    def user_channel(self) -> GuestChannel | None:
        """The channel to the agent, if the VM is running for a user."""
        return self._live.channel if self._has_vm and not self.record.is_spare else None

    @property
    def is_unflushed(self) -> bool:
        """Whether the volumes that `detach_volumes` gave may lack some of the guest's writes."""
        if self.record.status != "parked" and self.record.host_boot != boot_id():
            return True
        return VmRecord.is_in(self.vm.folder) and not self.record.is_flushed

    def report(self) -> VmReport:
        """Return the VM's state, for a heartbeat."""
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

    async def catch_up_record(self) -> None:
        """Retry a write of the record that failed because the disk was full."""
        await self._records.catch_up()

    async def start(self, request: StartVmRequest, sources: RestoreSources) -> None:
        """Restore the VM, unless that is already done."""
        async with self._lock:
            if not (self._has_vm or self._fault) and self.record.status == "running":
                try:
                    await self._restore(request, sources)
                    if request.stays_paused:
                        await self._saver.pause()
                    await self._records.write()
                    self._has_vm = True
                    await self._gateway.attach(self.vm, self.record.egress)
                except _FAULTS as error:
                    log.error("sandbox %s did not start: %s", self.vm.id, error)
                    await self._halt(f"The VM did not start: {error}")
            self._require_vm()

    async def repurpose(self, request: StartVmRequest, sources: RestoreSources) -> None:
        """Give a pooled generic VM the disk of the sandbox that has claimed the VM."""
        async with self._lock:
            self._require_vm()
            if self.record.is_spare and self._live.channel:
                self._records.change(size=request.size, template_disk=request.release.disk_sha256)
                try:
                    await sources.replace_root(self.vm, self._live.channel, request)
                    await self._records.write(is_spare=False)
                except _FAULTS as error:
                    log.error("sandbox %s did not start: %s", self.vm.id, error)
                    await self._halt(f"The VM did not start: {error}")
                    self._require_vm()
                phases.end("restore")

    async def adopt(self) -> None:
        """Take over the VM from an earlier worker, restoring the VM if it is hibernated."""
        if self.record.status == "parked":
            await self._restore_hibernated()
        elif self.record.status == "running":
            self._has_vm = True
            await self._machines.set_paused(self.vm, self.record.is_paused)
            if not self.record.is_paused:
                self._live.channel = self._machines.open_channel(self.vm)
                refresh(self._live.channel)  # The earlier worker may have left the guest frozen.
        if self._has_vm:
            await self._gateway.attach(self.vm, self.record.egress)

    async def relay(self, message: bytes) -> bytes:
        """Pass an encoded call to the guest's agent, and return the encoded reply."""
        self._require_vm()
        if self._live.channel is None:
            raise ConflictError(Code.SANDBOX_ASLEEP, PAUSED)
        self._untouched_since = None
        try:
            return await self._live.channel.relay(message)
        finally:  # The call may have been waiting while a snapshot was taken.
            self._untouched_since = None

    async def has_changed(self, snapshot_id: str) -> bool:
        """Return False only if that snapshot still holds all of the sandbox's state."""
        if self._untouched_since != snapshot_id or await self._live.has_run():
            return True
        return self._untouched_since != snapshot_id

    async def note_stored(self, snapshot_id: str) -> None:
        """Make a stored snapshot the parent of the VM's next save, if it is the VM's latest."""
        if snapshot_id == self.record.last_snapshot:
            await self._records.write_eventually(parent=snapshot_id)

    async def set_egress(self, settings: EgressSettings, stays_standby: bool = False) -> int:
        """Apply egress settings unless they are outdated, and return the version in force.

        New settings mean that a standby VM has been claimed, unless `stays_standby` is set.
        """
        if settings.version >= self.record.egress.version:
            is_spare = self.record.is_spare and stays_standby
            self._records.change(egress=settings, is_spare=is_spare)
            if self._has_vm:
                await self._gateway.attach(self.vm, settings)
            if self._has_vm or self.record.status == "parked":
                await self._records.write()
        version = self.record.egress.version
        await self._gateway.require_in_force(self.vm.id)
        return version

    async def pause(self, sequence: int) -> None:
        """Pause the VM, whether or not its guest manages to flush its disks."""
        async with self._request_lock(sequence, "paused"):
            await self._saver.pause()

    async def unpause(self, sequence: int) -> None:
        """Let a paused VM run again."""
        async with self._request_lock(sequence, "resumed"):
            if self._live.channel is None:
                await self._records.write_eventually(is_flushed=False)
                await self._live.unpause()
                await self._records.write_eventually(is_paused=False)

    async def capture(self, sequence: int, request: CaptureRequest, destination: Path) -> Captured:
        """Save a snapshot into `destination`. A repeated request returns the same snapshot."""
        # A finished snapshot stays valid even if the VM has died since.
        if destination.exists() and self._find_fault():
            return SnapshotManifest.read(destination).captured
        async with self._request_lock(sequence, "saved"):
            if not destination.exists():
                self._untouched_since = request.snapshot_id
                await self._saver.capture(request, destination)
            return SnapshotManifest.read(destination).captured

    async def grow_disk(self, size_mib: int) -> None:
        """Grow the root disk and its filesystem. Repeating the request is harmless."""
        async with self._request_lock(None, "given a larger disk"):
            await self._live.grow_disk(size_mib)

    async def correct_clock(self) -> None:
        """Correct the drift of the guest's clock, unless an operation is in progress."""
        if not self._lock.locked():
            await self._live.correct_clock()

    async def freeze_vcpus(self) -> None:
        """Stop the vCPUs to relieve the host. Control is not told, and calls to the guest wait.

        If another operation is in progress, this only shortens that operation's flush.
        """
        if self._lock.locked():
            self._live.shorten_flush()
            return
        async with self._lock:
            await self._live.freeze_vcpus()

    async def thaw_vcpus(self) -> None:
        """Undo `freeze_vcpus`, unless another operation is in progress."""
        if self._live.is_frozen and not self._lock.locked():
            async with self._lock:
                await self._live.thaw_vcpus()

    async def hibernate(self) -> None:
        """Save the VM on this host's data disk and stop it. The next worker restores the VM."""
        async with self._lock:
            if not self._has_vm or self._find_fault():
                return
            await asyncio.to_thread(remove_tree, self._hibernation_snapshot)
            await self._saver.save_for_hibernation(self._hibernation_snapshot)
            await self._halt("The VM is hibernated.")
            await asyncio.to_thread(jail.empty, self.vm)

    async def stop(self) -> None:
        """Kill the VM, and keep its disks."""
        self._live.shorten_flush(at_once=True)
        async with self._lock:
            await self._halt("The VM was stopped.")
            if not VmRecord.is_in(self.vm.folder):  # The volumes were never fully loaded.
                await in_thread(partial(drives.forget_all, self.vm))
            await self._records.write(status="stopped")

    async def detach_volumes(self) -> Path | None:
        """Flush and stop the VM. Return the folder with its volumes, if it ever ran.

        If the guest does not flush, this raises and the VM stays alive for another attempt.
        """
        async with self._lock:
            if self.record.status == "parked":
                return self._hibernation_snapshot
            if not VmRecord.is_in(self.vm.folder) or self.record.host_boot != boot_id():
                return None
            if not self._are_volumes_final:
                is_flushed = self.record.is_flushed or await self._flush_to_detach()
                await self._halt("The VM was stopped.")
                await self._records.write_eventually(status="stopped", is_flushed=is_flushed)
                await in_thread(lambda: drives.version_changed_drives(self.vm))
                self._are_volumes_final = True
            return self.vm.folder

    async def destroy(self) -> None:
        """Kill the VM, and delete its files."""
        self._live.shorten_flush(at_once=True)
        async with self._lock:
            await self._halt("The sandbox was deleted.")
            await self._machines.destroy(self.vm.id)

    @asynccontextmanager
    async def _request_lock(self, sequence: int | None, done: str) -> AsyncIterator[None]:
        """Run a request under the lock, unless a later request has overtaken it."""
        async with self._lock:
            sequence = self.record.sequence if sequence is None else sequence
            if sequence < self.record.sequence:
                raise ConflictError(
                    Code.STALE_GENERATION, "A later request for this sandbox has already run."
                )
            self._require_vm()
            if self.record.is_spare:
                await self._records.write_eventually(is_spare=False)
            self._records.change(sequence=sequence)
            self._untouched_since = None
            try:
                yield
            except _FAULTS as error:
                self._require_vm()
                detail = f"The VM could not be {done}: {error}."
                if isinstance(error, LostWritesError):
                    # Not a 503, which clients retry. The retry would succeed, and hide the loss.
                    detail += " Check the sandbox's files. Another save will store what remains."
                    raise GuestError(Code.DISK_WRITE_FAILED, detail) from error
                if isinstance(error, QuiesceError) and not self.record.has_lost_writes:
                    detail += " The sandbox is unchanged. Check its disk activity, and try again."
                raise UnavailableError(Code.STORAGE_FAILED, detail) from error

    async def _restore(self, request: StartVmRequest, sources: RestoreSources) -> None:
        is_new = not (request.restore and request.restore.is_continuation)
        if self._live.channel:  # An earlier attempt could not fetch a volume.
            self._live.channel.close("The VM did not start.")
            await self._machines.stop(self.vm.id)
        async with sources.open(request) as snapshot:
            is_generic = not request.restore and has_other_root(snapshot, request)
            warms_up = request.is_spare and not (request.restore or is_generic)
            self._live.channel = channel = await self._machines.restore(
                self.vm,
                snapshot,
                is_new and not is_generic,
                request.release if warms_up else None,
                had_network=request.restore is not None,
            )
            saved_disk_mib = (snapshot / ROOT_DISK_FILE).stat().st_size // limits.MIB
        if is_generic:
            await sources.replace_root(self.vm, channel, request)
        elif saved_disk_mib < request.size.disk_mib:  # The disk has grown since the snapshot.
            try:
                await self._live.grow_disk(request.size.disk_mib)
            except GuestError as error:  # The owner still needs the sandbox, and can ask again.
                log.warning("the filesystem of sandbox %s did not grow: %.300r", self.vm.id, error)
        phases.end("restore")
        for slot, drive in enumerate(await sources.load_volumes(self.vm, request)):
            await self._machines.mount(self.vm, channel, slot, drive, request.release.user)
            phases.end("volumes")

    async def _flush_to_detach(self) -> bool:
        """Return whether the guest flushed. Raise if it has not, but still may."""
        if not self._has_vm or self._find_fault():
            return False
        began_at = self.record.detach_began_at or time.time()
        await self._records.write_eventually(detach_began_at=began_at)
        seconds_left = began_at + self._machines.tuning.delete_flush_seconds - time.time()
        try:
            await self._live.flush(is_urgent=seconds_left <= 0)
        except VmmError as error:
            if seconds_left <= 0 or self._find_fault():
                log.warning("stopping sandbox %s, although %s", self.vm.id, error)
                return False
            await self._gateway.detach(self.vm.id)
            detail = (
                f"The sandbox's volumes are not saved yet: {error}. Its VM is kept, with no "
                "network, so that the flush can finish. Try again."
            )
            raise UnavailableError(Code.STORAGE_FAILED, detail) from error
        return True

    async def _restore_hibernated(self) -> None:
        try:
            await self._machines.stop(self.vm.id)  # An earlier attempt may have been interrupted.
            self._live.channel = await self._machines.restore(
                self.vm, self._hibernation_snapshot, as_new_sandbox=False, had_network=True
            )
            if self.record.is_paused:
                await self._saver.pause()
            is_flushed = self.record.is_paused and self.record.is_flushed
            await self._records.write(status="running", host_boot=boot_id(), is_flushed=is_flushed)
        except _FAULTS as error:
            if self._live.channel:
                self._live.channel.close("The VM did not resume.")
                self._live.channel = None
            # The error may be temporary and the snapshot is the only copy, so the VM stays
            # hibernated.
            log.error("sandbox %s did not resume: %s", self.vm.id, error)
            self._why_still_hibernated = f"The sandbox is saved, but did not resume: {error}"
            await self._machines.stop(self.vm.id)
        else:
            self._has_vm = True
            await asyncio.to_thread(remove_tree, self._hibernation_snapshot)

    async def _halt(self, reason: str) -> None:
        self._fault = self._find_fault() or reason
        self._has_vm = False
        if self._live.channel:
            self._live.channel.close(reason)
        await self._gateway.detach(self.vm.id)
        await self._machines.stop(self.vm.id)

    def _find_fault(self) -> str | None:
        fault = self._fault if self._fault or not self._has_vm else self._live.find_fault()
        if fault and self.record.status == "running" and self.record.is_from_earlier_boot:
            return "Its host restarted without saving the VM, as in a power cut."
        return fault

    def _require_vm(self) -> None:
        if self._why_still_hibernated and not self._fault:
            raise ConflictError(Code.SANDBOX_NOT_RESUMED, self._why_still_hibernated)
        if (fault := self._find_fault()) or not self._has_vm:
            raise ConflictError(Code.SANDBOX_FAILED, fault or "The VM is not running.")
