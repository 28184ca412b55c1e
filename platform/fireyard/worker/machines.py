"""Running VMs with an agent that answers: the driver and the channel, put together."""

import asyncio
import hashlib
import os
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path

from fireyard.model import limits
from fireyard.model.errors import FireyardError
from fireyard.model.hosts import SnapshotCompatibility
from fireyard.model.sandboxes import MachineSize
from fireyard.model.snapshots import SNAPSHOT_FORMAT, SnapshotTraits
from fireyard.model.templates import TemplateVersion
from fireyard.model.volumes import Drive
from fireyard.system.cgroups import Cgroup
from fireyard.system.files import begin_folder, commit_folder, remove_tree
from fireyard.system.hardware import cpu_model
from fireyard.system.programs import HostError, log_tail
from fireyard.system.threads import in_thread
from fireyard.worker import quiesce
from fireyard.worker.channel import GuestChannel
from fireyard.worker.quiesce import refresh
from fireyard.worker.settings import WorkerSettings, WorkerTuning
from fireyard.worker.start_command import warm_up
from fireyard.worker.vmm import logs
from fireyard.worker.vmm.driver import Driver
from fireyard.worker.vmm.firecracker import Firecracker
from fireyard.worker.vmm.pages import released_bytes, written_bytes
from fireyard.worker.vmm.qemu import Qemu
from fireyard.worker.vmm.releases import keep_releases
from fireyard.worker.vmm.vm import VOLUME_FILES, Vm, VmmError


def load_driver(settings: WorkerSettings) -> Driver:
    if settings.vmm == "qemu":
        return Qemu(settings)
    if settings.firecracker_dir is None:
        raise HostError("Set FIREYARD_FIRECRACKER_DIR to the folder of firecracker and jailer.")
    releases = keep_releases(settings.firecracker_dir, settings.worker_dir / "firecracker")
    return Firecracker(releases, settings)


class Machines:
    def __init__(self, driver: Driver, settings: WorkerSettings) -> None:
        self.driver = driver
        self.tuning: WorkerTuning = settings
        self.brief_seconds = settings.guest_silence_seconds / 4
        """How long a guest gets for a call that the worker can do without."""
        self._folder = settings.worker_dir / "vms" / driver.name
        self._cgroup = Cgroup(settings.cgroup_parent)
        self._promised_mib = 0
        self.loads = SnapshotCompatibility(
            format_versions=[SNAPSHOT_FORMAT],
            vmm_versions=driver.versions,
            cpu_model=cpu_model(),
            host_kernel=os.uname().release,
        )

    def locate(
        self,
        vm_id: str,
        size: MachineSize,
        uid: int,
        vmm_version: str | None = None,
        largest_volume_mib: int = 0,
    ) -> Vm:
        cgroup, version = self._cgroup.child(vm_id), vmm_version or self.driver.version
        return Vm(vm_id, size, uid, self.folder_of(vm_id), cgroup, version, largest_volume_mib)

    def folder_of(self, vm_id: str) -> Path:
        return self._folder / vm_id

    def ids_on_disk(self) -> list[str]:
        return sorted(folder.name for folder in self._folder.glob("*"))

    @asynccontextmanager
    async def booted(
        self, vm: Vm, bundle: Path, disk: Path, seconds: float
    ) -> AsyncIterator[GuestChannel]:
        """Cold-boot a VM that lasts for this block, which must end within `seconds`."""
        try:
            async with self._starting(vm, seconds):
                await self.driver.boot(vm, bundle, disk)
                channel = self._open_channel(vm, silence_seconds=seconds)
                try:
                    await channel.call("ping")
                    yield channel
                finally:
                    channel.close("The VM was only booted for a moment.")
        finally:
            await self.destroy(vm.id)

    async def restore(
        self, vm: Vm, snapshot: Path, as_new_sandbox: bool, to_warm: TemplateVersion | None = None
    ) -> GuestChannel:
        async with self._starting(vm, self.tuning.boot_seconds):
            await self.driver.restore(vm, snapshot)
            channel = self.adopt(vm)
            try:
                if as_new_sandbox:
                    # It follows from the id, so that a sandbox keeps it through a rollback.
                    machine_id = hashlib.sha256(vm.id.encode()).hexdigest()[:32]
                    await channel.call("machine.become", hostname=vm.id, machine_id=machine_id)
                await refresh(channel)  # User processes run from here on.
                if to_warm:
                    await warm_up(channel, to_warm)
            except BaseException:
                channel.close("The VM did not start.")
                raise
        return channel

    async def mount(
        self, vm: Vm, channel: GuestChannel, slot: int, drive: Drive, user: str
    ) -> None:
        """Its image is already on the drive."""
        async with self._starting(vm, self.tuning.boot_seconds):
            await self.driver.announce_size(vm, VOLUME_FILES[slot])
            await channel.call(
                "volume.mount",
                slot=slot,
                path=drive.path,
                size_bytes=drive.size_mib * limits.MIB,
                read_only=drive.read_only,
                owner=None if drive.version else user,
            )

    def adopt(self, vm: Vm) -> GuestChannel:
        return self._open_channel(vm, self.tuning.guest_silence_seconds)

    async def settle(self, vm: Vm, is_paused: bool) -> None:
        """An earlier worker may have been cut off between its record and the deed."""
        with suppress(VmmError):  # A fault is found by whatever comes next.
            await (self.driver.pause if is_paused else self.driver.resume)(vm)

    async def freeze(
        self, channel: GuestChannel, is_brief: bool = False, extra_lease_seconds: float = 0
    ) -> None:
        """Stop the guest's user processes, so that a snapshot's clones start with them stopped."""
        silence = self.tuning.guest_silence_seconds
        seconds = self.brief_seconds if is_brief else silence
        # The lease outlasts the time that a clone has to answer, and so to be reseeded.
        await quiesce.freeze(channel, seconds, 2 * silence + extra_lease_seconds)

    async def thaw(self, channel: GuestChannel) -> None:
        """Correct the guest's clock and let its user processes run. A slow guest does so later."""
        with suppress(FireyardError, TimeoutError):
            async with asyncio.timeout(self.brief_seconds):
                await refresh(channel)

    @asynccontextmanager
    async def room_to_save(self, vm: Vm) -> AsyncIterator[None]:
        """Reserve disk space for the VM's flush and snapshot, or raise `HostError`.

        A guest that flushes onto a full disk gets write errors, and loses data.
        """
        pages = await asyncio.to_thread(
            lambda: sum(map(written_bytes, vm.cgroup.pids())) + released_bytes(vm)
        )
        needed_mib = min(vm.size.memory_mib, pages // limits.MIB + self.tuning.disk_reserve_mib)
        if shutil.disk_usage(vm.folder).free < (self._promised_mib + needed_mib) * limits.MIB:
            raise HostError(f"its host's disk has less than {needed_mib} MiB free")
        self._promised_mib += needed_mib
        try:
            yield
        finally:
            self._promised_mib -= needed_mib

    async def snapshot(
        self,
        vm: Vm,
        channel: GuestChannel | None,
        destination: Path,
        describe: Callable[[Path], None] = lambda folder: None,
    ) -> None:
        """Save the VM. With a channel it runs on afterwards. With none it is already paused."""
        partial = await in_thread(lambda: begin_folder(destination))
        try:
            async with self._paused(vm, channel) if channel else nullcontext():
                await self.driver.snapshot(vm, partial)
            if channel:
                await self.thaw(channel)
            await in_thread(lambda: describe(partial))
            await in_thread(lambda: commit_folder(partial, destination))
        finally:
            await in_thread(lambda: remove_tree(partial))

    def traits(self, vm: Vm, guest_bundle: str) -> SnapshotTraits:
        return SnapshotTraits(
            format_version=SNAPSHOT_FORMAT,
            vmm=self.driver.name,
            vmm_version=vm.vmm_version,
            cpu_model=self.loads.cpu_model,
            host_kernel=self.loads.host_kernel,
            guest_bundle=guest_bundle,
        )

    def find_fault(self, vm: Vm) -> str | None:
        if self.driver.is_running(vm):
            return None
        if vm.cgroup.ran_out_of_memory():
            return "The VM exceeded its memory limit on the host, and was killed."
        fault = "The VM stopped: its kernel panicked, powered off or rebooted, or it was killed."
        said = logs.tail(vm)
        return f"{fault} Its VMM last logged:\n{said}" if said else fault

    async def stop(self, vm_id: str) -> None:
        """End the VMM, and its network with it. Its files stay."""
        await asyncio.to_thread(self._cgroup.child(vm_id).destroy)

    async def destroy(self, vm_id: str) -> None:
        await self.stop(vm_id)
        await asyncio.to_thread(remove_tree, self.folder_of(vm_id))

    def _open_channel(self, vm: Vm, silence_seconds: float) -> GuestChannel:
        return GuestChannel(
            lambda: self.driver.connect(vm), lambda: self.find_fault(vm), silence_seconds
        )

    @asynccontextmanager
    async def _paused(self, vm: Vm, channel: GuestChannel) -> AsyncIterator[None]:
        with channel.excusing_silence():
            try:
                await self.driver.pause(vm)
                yield
            finally:
                await self.settle(vm, is_paused=False)
                # Firecracker has reset the guest's end, without telling ours.
                channel.reconnect()

    @asynccontextmanager
    async def _starting(self, vm: Vm, seconds: float) -> AsyncIterator[None]:
        """Bound a start, and put what the VM printed in the error if it fails."""
        try:
            async with asyncio.timeout(seconds):
                yield
        except (TimeoutError, FireyardError) as error:
            cause = str(error) or f"The guest did not answer within {seconds:g} seconds."
            printed = [logs.tail(vm), log_tail(vm.console_log)]
            raise VmmError("\n".join(filter(None, [cause, *printed]))) from error
