"""Running VMs with an agent that answers: the driver and the channel, put together."""

import asyncio
import hashlib
import os
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from pathlib import Path

from fireyard.model import limits
from fireyard.model.errors import FireyardError
from fireyard.model.hosts import Loadable
from fireyard.model.sandboxes import MachineSize
from fireyard.model.snapshots import SNAPSHOT_FORMAT, SnapshotTraits
from fireyard.model.templates import Release
from fireyard.model.volumes import Drive
from fireyard.system.cgroups import Cgroup
from fireyard.system.files import begin_folder, commit_folder, remove_tree
from fireyard.system.hardware import cpu_model
from fireyard.system.programs import HostError, log_tail
from fireyard.system.threads import in_thread
from fireyard.worker.channel import GuestChannel
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.start_command import warm_up
from fireyard.worker.vmm import jail
from fireyard.worker.vmm.driver import Driver
from fireyard.worker.vmm.firecracker import Firecracker
from fireyard.worker.vmm.pages import written_bytes
from fireyard.worker.vmm.qemu import Qemu
from fireyard.worker.vmm.releases import keep_releases
from fireyard.worker.vmm.vm import VOLUME_FILES, Vm, VmmError

_ENTROPY_BYTES = 64
_SLOWEST_SAVE_MIB_PER_SECOND = 50


def load_driver(settings: WorkerSettings) -> Driver:
    if settings.vmm == "qemu":
        return Qemu()
    if settings.firecracker_dir is None:
        raise HostError("Set FIREYARD_FIRECRACKER_DIR to the folder of firecracker and jailer.")
    releases = keep_releases(settings.firecracker_dir, settings.worker_dir / "firecracker")
    return Firecracker(releases, settings)


class Machines:
    def __init__(self, driver: Driver, settings: WorkerSettings) -> None:
        self.driver = driver
        self._settings = settings
        self._folder = settings.worker_dir / "vms" / driver.name
        self._cgroup = Cgroup(settings.cgroup_parent)
        self._promised_mib = 0
        self.loads = Loadable(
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
        self, vm: Vm, snapshot: Path, as_new_sandbox: bool, to_warm: Release | None = None
    ) -> GuestChannel:
        async with self._starting(vm, self._settings.boot_seconds):
            await self.driver.restore(vm, snapshot)
            channel = self.adopt(vm)
            try:
                await refresh(channel)
                if to_warm:  # Before it is named, which makes the agent forget that.
                    await warm_up(channel, to_warm)
                if as_new_sandbox:
                    # It follows from the id, so that a sandbox keeps it through a rollback.
                    machine_id = hashlib.sha256(vm.id.encode()).hexdigest()[:32]
                    await channel.call("machine.become", hostname=vm.id, machine_id=machine_id)
            except BaseException:
                channel.close("The VM did not start.")
                raise
        return channel

    async def mount(
        self, vm: Vm, channel: GuestChannel, slot: int, drive: Drive, user: str
    ) -> None:
        """Its image is already on the drive."""
        async with self._starting(vm, self._settings.boot_seconds):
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
        return self._open_channel(vm, self._settings.guest_silence_seconds)

    async def settle(self, vm: Vm, is_paused: bool) -> None:
        """An earlier worker may have been cut off between its record and the deed."""
        with suppress(VmmError, TimeoutError):  # A fault is found by whatever comes next.
            # The VMM answers only once it has finished any save that was given up on.
            async with asyncio.timeout(self._settings.guest_silence_seconds + _seconds_to_save(vm)):
                await (self.driver.pause if is_paused else self.driver.resume)(vm)

    async def flush(self, vm: Vm, channel: GuestChannel) -> bool:
        """So that its disks alone are enough. Returns whether the guest did it in time."""
        seconds = self._settings.guest_silence_seconds / 4
        if vm.largest_volume_mib:  # Its memory will not be there to make up for what is missing.
            seconds += _seconds_to_save(vm)
        with suppress(FireyardError, TimeoutError):
            async with asyncio.timeout(seconds):
                await channel.call("machine.flush")
                return True
        return False

    async def correct_clock(self, channel: GuestChannel) -> None:
        with suppress(FireyardError, TimeoutError):
            async with asyncio.timeout(self._settings.guest_silence_seconds / 4):
                await refresh(channel)

    @contextmanager
    def room_to_save(self, vm: Vm) -> Iterator[None]:
        """A guest that flushes onto a full volume gets errors from its disk, and loses data."""
        needed_mib = vm.size.memory_mib
        if not jail.unfinished_save(vm).exists():
            written_mib = sum(map(written_bytes, vm.cgroup.pids())) // limits.MIB
            needed_mib = min(needed_mib, written_mib + self._settings.disk_reserve_mib)
        if shutil.disk_usage(vm.folder).free < (self._promised_mib + needed_mib) * limits.MIB:
            raise HostError(f"its host's disk has less than {needed_mib} MiB free")
        self._promised_mib += needed_mib
        try:
            yield
        finally:
            self._promised_mib -= needed_mib

    def in_good_time(self, vm: Vm) -> asyncio.Timeout:
        return asyncio.timeout(self._settings.boot_seconds + 2 * _seconds_to_save(vm))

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
                await self.correct_clock(channel)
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
        return "The VM stopped: its kernel panicked, powered off or rebooted, or it was killed."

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
            printed = [log_tail(vm.vmm_log), log_tail(vm.console_log)]
            raise VmmError("\n".join(filter(None, [cause, *printed]))) from error


def _seconds_to_save(vm: Vm) -> float:
    return vm.size.memory_mib / _SLOWEST_SAVE_MIB_PER_SECOND


async def refresh(channel: GuestChannel) -> None:
    # The first call after a restore is slow, and would deliver a time that is already old.
    await channel.call("ping")
    entropy = secrets.token_bytes(_ENTROPY_BYTES)
    await channel.call("machine.refresh", entropy, time_ns=time.time_ns())
