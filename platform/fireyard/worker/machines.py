"""Starting and saving VMs whose agent answers: the VMM driver and the guest channel together."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from fireyard.model import limits
from fireyard.model.errors import FireyardError, GuestError
from fireyard.model.gateway import GUEST_ADDRESS
from fireyard.model.guest_protocol.machine import (
    MachineBecome,
    MachineEndConnections,
    MachineGrow,
    Ping,
    VolumeMount,
)
from fireyard.model.hosts import SnapshotCompatibility
from fireyard.model.sandboxes import MachineSize
from fireyard.model.snapshots import SnapshotTraits
from fireyard.model.storage import PACK_FORMAT
from fireyard.model.templates import TemplateVersion
from fireyard.model.volumes import Drive
from fireyard.serving.retry import retry
from fireyard.system.btrfs import DataDisk
from fireyard.system.cgroups import Cgroup
from fireyard.system.files import begin_folder, commit_folder, remove_tree
from fireyard.system.hardware import cpu_model
from fireyard.system.programs import HostError, log_tail
from fireyard.system.threads import in_thread
from fireyard.worker.agent import quiesce
from fireyard.worker.agent.channel import GuestChannel
from fireyard.worker.agent.quiesce import refresh
from fireyard.worker.agent.start_command import warm_up
from fireyard.worker.settings import WorkerSettings, WorkerTuning
from fireyard.worker.vmm import logs
from fireyard.worker.vmm.driver import Driver
from fireyard.worker.vmm.firecracker import Firecracker
from fireyard.worker.vmm.pages import released_bytes, written_bytes
from fireyard.worker.vmm.qemu import Qemu
from fireyard.worker.vmm.versions import install_versions
from fireyard.worker.vmm.vm import VOLUME_FILES, Vm, VmmError


def load_driver(settings: WorkerSettings) -> Driver:
    """Return the driver for the configured VMM."""
    if settings.vmm == "qemu":
        return Qemu(settings)
    if settings.firecracker_dir is None:
        raise HostError("Set FIREYARD_FIRECRACKER_DIR to the folder of firecracker and jailer.")
    releases = install_versions(settings.firecracker_dir, settings.worker_dir / "firecracker")
    return Firecracker(releases, settings)


async def become(vm: Vm, channel: GuestChannel) -> None:
    """Give the guest its hostname, and a machine id that survives a rollback."""
    machine_id = hashlib.sha256(vm.id.encode()).hexdigest()[:32]
    await channel.call(MachineBecome(hostname=vm.id, machine_id=machine_id))


class Machines:
    """Operations on any VM of this host, whether it runs a sandbox or makes a boot snapshot."""

    def __init__(self, driver: Driver, settings: WorkerSettings) -> None:
        self.driver = driver
        self.tuning: WorkerTuning = settings
        self.short_timeout = settings.guest_silence_seconds / 4
        """The timeout, in seconds, for a guest call that the worker can do without."""
        self._folder = settings.worker_dir / "vms" / driver.name
        self._cgroup = Cgroup(settings.cgroup_parent)
        self._reserved_mib = 0
        self.compatibility = SnapshotCompatibility(
            format_versions=[1, PACK_FORMAT],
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
        """Return the `Vm` value for an id, without creating anything."""
        cgroup, version = self._cgroup.child(vm_id), vmm_version or self.driver.version
        return Vm(vm_id, size, uid, self.folder_of(vm_id), cgroup, version, largest_volume_mib)

    def folder_of(self, vm_id: str) -> Path:
        """Return the folder for the VM's files."""
        return self._folder / vm_id

    def ids_on_disk(self) -> list[str]:
        """List the VMs that have a folder, whether or not they are running."""
        return sorted(folder.name for folder in self._folder.glob("*"))

    @asynccontextmanager
    async def booted(
        self, vm: Vm, bundle: Path, disk: Path, seconds: float
    ) -> AsyncIterator[GuestChannel]:
        """Cold-boot a VM that lasts for this block, which must end within `seconds`."""
        try:
            async with self.starting(vm, seconds):
                await self.driver.boot(vm, bundle, disk)
                channel = self._new_channel(vm, silence_seconds=seconds)
                try:
                    await channel.call(Ping())
                    yield channel
                finally:
                    channel.close("The VM was only booted for a moment.")
        finally:
            await self.destroy(vm.id)

    async def restore(
        self,
        vm: Vm,
        snapshot: Path,
        as_new_sandbox: bool,
        to_warm: TemplateVersion | None = None,
        had_network: bool = False,
    ) -> GuestChannel:
        """Start a VM from a snapshot, and return its channel once user processes are running.

        `as_new_sandbox` gives the guest its own hostname and machine id. `to_warm` runs a throwaway
        command as that template's user, so that the first real command is fast. `had_network` means
        that the snapshot may hold connections to the outside.
        """
        async with self.starting(vm, self.tuning.boot_seconds):
            await self.driver.restore(vm, snapshot)
            channel = self.open_channel(vm)
            try:
                if as_new_sandbox:
                    await become(vm, channel)
                if had_network:
                    with suppress(GuestError):  # The agent of release 0.1.0 lacks this call.
                        await channel.call(MachineEndConnections(own_address=GUEST_ADDRESS))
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
        """Mount a volume in the guest. The volume's image must already be on the drive."""
        async with self.starting(vm, self.tuning.boot_seconds):
            await self.driver.announce_size(vm, VOLUME_FILES[slot])
            await channel.call(
                VolumeMount(
                    slot=slot,
                    path=drive.path,
                    size_bytes=drive.size_mib * limits.MIB,
                    read_only=drive.read_only,
                    owner=None if drive.version else user,
                )
            )

    async def grow_disk(self, vm: Vm, channel: GuestChannel, size_mib: int) -> None:
        """Grow a running VM's root disk, and then the filesystem on the disk."""
        size_bytes = size_mib * limits.MIB
        await self.driver.grow_root_disk(vm, size_bytes)
        async with asyncio.timeout(self.tuning.boot_seconds):
            await retry(  # The guest's kernel may not have seen the new size yet.
                partial(channel.call, MachineGrow(size_bytes=size_bytes)),
                when=lambda error: isinstance(error, GuestError),
                timeout=self.short_timeout,
            )

    def open_channel(self, vm: Vm) -> GuestChannel:
        """Open a channel to a VM that is already running."""
        return self._new_channel(vm, self.tuning.guest_silence_seconds)

    async def set_paused(self, vm: Vm, is_paused: bool) -> None:
        """Pause or resume the VM, ignoring errors.

        An earlier worker may have died between writing its record and changing the VM.
        """
        with suppress(VmmError):  # The next operation will detect any fault.
            await (self.driver.pause if is_paused else self.driver.resume)(vm)

    async def freeze_processes(
        self, channel: GuestChannel, is_urgent: bool = False, extra_lease_seconds: float = 0
    ) -> None:
        """Stop the guest's user processes, so that a snapshot's clones start with them stopped."""
        silence = self.tuning.guest_silence_seconds
        seconds = self.short_timeout if is_urgent else silence
        # The lease outlasts the time that a clone has to answer, and so to be reseeded.
        await quiesce.freeze(channel, seconds, 2 * silence + extra_lease_seconds)

    async def thaw_processes(self, channel: GuestChannel) -> None:
        """Correct the guest's clock and let its user processes run. A slow guest does so later."""
        with suppress(FireyardError, TimeoutError):
            async with asyncio.timeout(self.short_timeout):
                await refresh(channel)

    @asynccontextmanager
    async def reserve_disk_for_save(self, vm: Vm) -> AsyncIterator[None]:
        """Reserve disk space for the VM's flush and snapshot, or raise `HostError`.

        A guest that flushes onto a full disk gets write errors, and loses data.
        """
        pages = await asyncio.to_thread(
            lambda: sum(map(written_bytes, vm.cgroup.pids())) + released_bytes(vm)
        )
        needed_mib = min(vm.size.memory_mib, pages // limits.MIB + self.tuning.disk_reserve_mib)
        if DataDisk(vm.folder).free_bytes() < (self._reserved_mib + needed_mib) * limits.MIB:
            raise HostError(f"its host's data disk has less than {needed_mib} MiB free")
        self._reserved_mib += needed_mib
        try:
            yield
        finally:
            self._reserved_mib -= needed_mib

    async def snapshot(
        self,
        vm: Vm,
        channel: GuestChannel | None,
        destination: Path,
        describe: Callable[[Path], None] = lambda folder: None,
    ) -> None:
        """Save the VM into the new folder `destination`, to which `describe` may add files.

        With a channel, the VM is paused for the save and then runs on. With no channel, the VM must
        already be paused.
        """
        unfinished = await in_thread(lambda: begin_folder(destination))
        try:
            async with self._paused(vm, channel) if channel else nullcontext():
                await self.driver.snapshot(vm, unfinished)
            if channel:
                await self.thaw_processes(channel)
            await in_thread(lambda: describe(unfinished))
            await in_thread(lambda: commit_folder(unfinished, destination))
        finally:
            await in_thread(lambda: remove_tree(unfinished))

    def traits(self, vm: Vm, guest_bundle: str) -> SnapshotTraits:
        """Return what a host must match in order to load a snapshot of this VM."""
        return SnapshotTraits(
            format_version=PACK_FORMAT,
            vmm=self.driver.name,
            vmm_version=vm.vmm_version,
            cpu_model=self.compatibility.cpu_model,
            host_kernel=self.compatibility.host_kernel,
            guest_bundle=guest_bundle,
        )

    def find_fault(self, vm: Vm) -> str | None:
        """Return why the VMM has exited, or None while the VMM runs."""
        if self.driver.is_running(vm):
            return None
        if vm.cgroup.ran_out_of_memory():
            return "The VM exceeded its memory limit on the host, and was killed."
        fault = "The VM stopped: its kernel panicked, powered off or rebooted, or it was killed."
        message = logs.tail(vm)
        return f"{fault} Its VMM last logged:\n{message}" if message else fault

    async def stop(self, vm_id: str) -> None:
        """Kill the VMM, which also removes its network. The VM's files stay."""
        await asyncio.to_thread(self._cgroup.child(vm_id).destroy)

    async def destroy(self, vm_id: str) -> None:
        """Kill the VMM, and delete the VM's files."""
        await self.stop(vm_id)
        await asyncio.to_thread(remove_tree, self.folder_of(vm_id))

    def _new_channel(self, vm: Vm, silence_seconds: float) -> GuestChannel:
        return GuestChannel(
            lambda: self.driver.connect(vm), lambda: self.find_fault(vm), silence_seconds
        )

    @asynccontextmanager
    async def _paused(self, vm: Vm, channel: GuestChannel) -> AsyncIterator[None]:
        with channel.expecting_silence():
            try:
                await self.driver.pause(vm)
                yield
            finally:
                await self.set_paused(vm, is_paused=False)
                # Firecracker has reset the guest's end, without telling ours.
                channel.reconnect()

    @asynccontextmanager
    async def starting(self, vm: Vm, seconds: float) -> AsyncIterator[None]:
        """Time out a start, and add the VM's logs to the error if the start fails."""
        try:
            async with asyncio.timeout(seconds):
                yield
        except (TimeoutError, FireyardError) as error:
            cause = str(error) or f"The guest did not answer within {seconds:g} seconds."
            # If the agent reported the error, the VM itself works and its logs would mislead.
            is_from_agent = isinstance(error, GuestError)
            printed = [] if is_from_agent else [logs.tail(vm), log_tail(vm.console_log)]
            raise VmmError("\n".join(filter(None, [cause, *printed]))) from error
