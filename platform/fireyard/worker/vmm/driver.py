"""The interface of a VMM driver. tests/vmm/test_driver_contract.py checks both drivers.

A driver keeps no state about a VM and no connection to the VM, so a new worker can drive the VMs
that an earlier worker started.
"""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import ClassVar

from fireyard.model import limits
from fireyard.model.gateway import GATEWAY_ADDRESS, GUEST_ADDRESS
from fireyard.model.sandboxes import MachineSize, VmmName
from fireyard.system.cgroups import CgroupLimits
from fireyard.system.files import open_untrusted
from fireyard.system.threads import in_thread
from fireyard.worker import network
from fireyard.worker.settings import WorkerTuning
from fireyard.worker.stall_timeout import stall_timeout
from fireyard.worker.vmm import jail, logs
from fireyard.worker.vmm.launch import launch
from fireyard.worker.vmm.pages import disk_traffic_bytes
from fireyard.worker.vmm.vm import CHANNEL_SOCKET, ROOT_DISK_FILE, Vm, VmmError

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_POLL_SECONDS = 0.003
_VMM_TASKS = 128
# The host's and KVM's page tables are charged to the VM, and take 1/256 of the guest's memory.
_GUEST_MIB_PER_OVERHEAD_MIB = 64


class Driver(ABC):
    """Boots, pauses, snapshots and restores VMs with one kind of VMM."""

    name: ClassVar[VmmName]
    min_overhead_mib: ClassVar[int]

    versions: list[str]
    """The VMM versions whose snapshots this driver can load. New VMs use the first."""
    snapshot_traits: str
    """Any other driver configuration that a snapshot depends on."""

    def __init__(self, tuning: WorkerTuning) -> None:
        self._stall_seconds = tuning.save_stall_seconds

    @property
    def version(self) -> str:
        """The VMM version that new VMs use."""
        return self.versions[0]

    @classmethod
    def overhead_mib(cls, size: MachineSize) -> int:
        """Return what the VMM, its page tables and its page cache may use beyond guest memory."""
        return max(cls.min_overhead_mib, size.memory_mib // _GUEST_MIB_PER_OVERHEAD_MIB)

    async def boot(self, vm: Vm, bundle: Path, disk: Path) -> None:
        """Start the kernel in `bundle` on a private copy of `disk`."""
        await in_thread(lambda: jail.fill_for_boot(vm, bundle, disk))
        await self._boot(vm)

    async def restore(self, vm: Vm, snapshot: Path) -> None:
        """Run a copy of the VM in the `snapshot` folder. The snapshot is not changed."""
        if vm.vmm_version not in self.versions:
            raise VmmError(
                f"The snapshot needs {self.name} {vm.vmm_version}, which this host lacks. "
                "Run `fireyard fleet snapshots` to see which hosts can load it."
            )
        await in_thread(lambda: jail.fill_from_snapshot(vm, snapshot))
        await self._restore(vm)

    async def snapshot(self, vm: Vm, destination: Path) -> None:
        """Fill an empty folder with all that `restore` needs. The VM must be paused."""
        await self._save(vm, destination)
        await in_thread(lambda: jail.finish_snapshot(vm, destination))

    async def grow_root_disk(self, vm: Vm, size_bytes: int) -> None:
        """Make the root disk's file at least this large, and tell the guest."""

        def grow() -> None:
            with open(open_untrusted(vm.jail / ROOT_DISK_FILE, os.O_WRONLY), "wb") as disk:
                disk.truncate(max(size_bytes, os.fstat(disk.fileno()).st_size))

        await in_thread(grow)
        await self.announce_size(vm, ROOT_DISK_FILE)

    def is_running(self, vm: Vm) -> bool:
        """Return whether the VMM's process exists. A paused VM counts as running."""
        return bool(vm.cgroup.pids())

    async def connect(self, vm: Vm) -> Connection:
        """Open a byte stream to the guest's agent."""
        with jail.socket_path(vm, CHANNEL_SOCKET) as path:
            return await asyncio.open_unix_connection(path, limit=limits.MIB)

    @abstractmethod
    async def pause(self, vm: Vm) -> None:
        """Stop the VM's vCPUs."""

    @abstractmethod
    async def resume(self, vm: Vm) -> None:
        """Let the VM's vCPUs run."""

    @abstractmethod
    async def announce_size(self, vm: Vm, drive_file: str) -> None:
        """Tell the guest that a drive's file has grown."""

    @abstractmethod
    async def _boot(self, vm: Vm) -> None: ...

    @abstractmethod
    async def _restore(self, vm: Vm) -> None: ...

    @abstractmethod
    async def _save(self, vm: Vm, destination: Path) -> None:
        """Write the memory and state files."""

    async def _launch(
        self, vm: Vm, command: list[str], console: Path | None = None, stdin: Path | None = None
    ) -> None:
        cgroup_limits = CgroupLimits(
            cpus=vm.size.vcpus + 0.5,  # The half is for the thread that emulates devices.
            memory_bytes=(vm.size.memory_mib + self.overhead_mib(vm.size)) * limits.MIB,
            tasks=_VMM_TASKS,
            weight=vm.size.vcpus,
        )
        await launch(vm, command, cgroup_limits, console, stdin)

    @asynccontextmanager
    async def _while_working(self, vm: Vm) -> AsyncIterator[None]:
        """Raise `VmmError` if the VMM neither answers nor makes progress writing a snapshot.

        Any request may have to wait for a snapshot, if the worker that asked for the snapshot has
        died.
        """
        first: int | None = None

        def measure() -> int:
            nonlocal first
            written = 0
            with suppress(FileNotFoundError, ProcessLookupError):  # The request is about to fail.
                written = sum(map(disk_traffic_bytes, vm.cgroup.pids()))
            first = written if first is None else first
            # No snapshot is larger than memory, so a guest that writes on cannot extend the wait.
            counted = min(written - first, vm.size.memory_mib * limits.MIB)
            # A byte counts once when it is written, and again when it reaches the disk.
            return 2 * counted - vm.cgroup.unwritten_bytes()

        try:
            async with stall_timeout(measure, self._stall_seconds):
                yield
        except TimeoutError:
            detail = f"{self.name} neither answered nor wrote for {self._stall_seconds:g} seconds"
            raise VmmError(detail) from None

    async def _wait_until(self, vm: Vm, is_ready: Callable[[], Awaitable[bool]]) -> None:
        while not await is_ready():
            if not self.is_running(vm):
                raise VmmError(f"{self.name} exited as it started: {logs.tail(vm)}")
            await asyncio.sleep(_POLL_SECONDS)


def kernel_arguments(channel: str) -> str:
    """Return the guest's kernel command line. `channel` is `vsock` or `serial`."""
    return (
        # A panic reboots, and a reboot ends the VMM, which is how the worker learns of either.
        "console=ttyS0 quiet panic=-1 pci=off i8042.noaux i8042.nomux i8042.dumbkbd "
        f"fy_channel={channel} fy_gateway={GATEWAY_ADDRESS} "
        f"fy_address={GUEST_ADDRESS}/{network.PREFIX_LENGTH}"
    )
