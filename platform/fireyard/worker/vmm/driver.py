"""What a VMM driver does. One contract suite holds both drivers to it.

A driver keeps no state about a VM and no connection to it, so a new worker can drive the VMs
that an earlier one started.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import ClassVar

from fireyard.model import limits
from fireyard.model.gateway import GATEWAY_ADDRESS, GUEST_ADDRESS
from fireyard.model.sandboxes import VmmName
from fireyard.system.cgroups import CgroupLimits
from fireyard.system.programs import log_tail
from fireyard.system.threads import in_thread
from fireyard.worker import network
from fireyard.worker.vmm import jail
from fireyard.worker.vmm.launch import launch
from fireyard.worker.vmm.vm import CHANNEL_SOCKET, Vm, VmmError

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_POLL_SECONDS = 0.003
_VMM_TASKS = 128


class Driver(ABC):
    name: ClassVar[VmmName]
    overhead_mib: ClassVar[int]
    """Memory that the VMM and its share of the page cache may use beyond the guest's."""

    versions: list[str]
    """Those whose snapshots it can load. New VMs get the first."""
    snapshot_traits: str
    """Whatever else of this driver's set-up a snapshot freezes."""

    when_prepared: Callable[[], object] = staticmethod(lambda: None)
    """Called, on a thread of its own, once a VMM's surroundings are made and before it starts."""

    @property
    def version(self) -> str:
        return self.versions[0]

    async def boot(self, vm: Vm, bundle: Path, disk: Path) -> None:
        """Start the kernel in `bundle` on a private copy of `disk`."""
        await in_thread(lambda: jail.fill_for_boot(vm, bundle, disk))
        await self._boot(vm)

    async def restore(self, vm: Vm, snapshot: Path) -> None:
        """Run a copy of the VM in the `snapshot` folder, which is left as it is."""
        if vm.vmm_version not in self.versions:
            raise VmmError(f"It needs {self.name} {vm.vmm_version}, which this host lacks.")
        await in_thread(lambda: jail.fill_from_snapshot(vm, snapshot))
        await self._restore(vm)

    async def snapshot(self, vm: Vm, destination: Path) -> None:
        """Fill an empty folder with all that `restore` needs. The VM must be paused."""
        await self._save(vm, destination)
        await in_thread(lambda: jail.finish_snapshot(vm, destination))

    def is_running(self, vm: Vm) -> bool:
        return bool(vm.cgroup.pids())

    async def connect(self, vm: Vm) -> Connection:
        """Open a byte stream to the guest's agent."""
        with jail.socket_path(vm, CHANNEL_SOCKET) as path:
            return await asyncio.open_unix_connection(path, limit=limits.MIB)

    @abstractmethod
    async def pause(self, vm: Vm) -> None: ...

    @abstractmethod
    async def resume(self, vm: Vm) -> None: ...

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
            memory_bytes=(vm.size.memory_mib + self.overhead_mib) * limits.MIB,
            tasks=_VMM_TASKS,
        )
        await launch(vm, command, cgroup_limits, console, stdin, self.when_prepared)

    async def _wait_until(self, vm: Vm, is_ready: Callable[[], Awaitable[bool]]) -> None:
        while not await is_ready():
            if not self.is_running(vm):
                raise VmmError(f"{self.name} exited as it started: {log_tail(vm.vmm_log)}")
            await asyncio.sleep(_POLL_SECONDS)


def kernel_arguments(channel: str) -> str:
    return (
        # A panic reboots, and a reboot ends the VMM, which is how the worker learns of either.
        "console=ttyS0 quiet panic=-1 pci=off i8042.noaux i8042.nomux i8042.dumbkbd "
        f"fy_channel={channel} fy_gateway={GATEWAY_ADDRESS} "
        f"fy_address={GUEST_ADDRESS}/{network.PREFIX_LENGTH}"
    )
