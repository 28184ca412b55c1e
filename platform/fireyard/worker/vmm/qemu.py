"""QEMU's `microvm` machine in software emulation: for development, and no security boundary.

Guest memory is a private mapping of the snapshot's memory file, as under Firecracker. QEMU itself
saves only the device state; the changed pages are read from its process.
"""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from qemu.qmp import QMPClient, QMPError

from fireyard.guest.framing import SERIAL_PORT_NAME
from fireyard.model.bundle import AGENT_DRIVE_FILE, INITRAMFS_FILE, KERNEL_FILE
from fireyard.system.files import reflink
from fireyard.system.hardware import cpu_fact
from fireyard.system.programs import require_program, run
from fireyard.system.threads import in_thread
from fireyard.worker import network
from fireyard.worker.settings import WorkerTuning
from fireyard.worker.vmm import jail
from fireyard.worker.vmm.driver import Driver, kernel_arguments
from fireyard.worker.vmm.pages import copy_changed_pages
from fireyard.worker.vmm.vm import (
    API_SOCKET,
    CHANNEL_SOCKET,
    DRIVE_FILES,
    MEMORY_FILE,
    STATE_FILE,
    Vm,
    VmmError,
)

PROGRAM = "qemu-system-x86_64"


class Qemu(Driver):
    """Drives QEMU through its QMP socket."""

    name = "qemu"
    min_overhead_mib = 384

    def __init__(self, tuning: WorkerTuning) -> None:
        super().__init__(tuning)
        self._program = require_program(PROGRAM)
        self.versions = re.findall(r"\d+\.\d+\.\d+", run(self._program, "--version").decode())[:1]
        self.snapshot_traits = ""

    async def pause(self, vm: Vm) -> None:
        """Stop the VM's vCPUs."""
        async with self._monitor(vm) as monitor:
            await monitor.execute("stop")

    async def resume(self, vm: Vm) -> None:
        """Let the VM's vCPUs run."""
        async with self._monitor(vm) as monitor:
            await monitor.execute("cont")

    async def announce_size(self, vm: Vm, drive_file: str) -> None:
        """Resize the drive to the current size of its file."""
        size = (vm.jail / drive_file).lstat().st_size
        async with self._monitor(vm) as monitor:
            await monitor.execute("block_resize", {"device": drive_file, "size": size})

    async def _boot(self, vm: Vm) -> None:
        # An emulated CPU does not speculate, and the defences against that halve its speed.
        quirks = f"reboot=t mitigations=off {clock_arguments()}"
        arguments = f"{kernel_arguments('serial')} {quirks}"
        kernel = ["-kernel", KERNEL_FILE, "-initrd", INITRAMFS_FILE, "-append", arguments]
        command = [*self._command(vm), *kernel, "-serial", "file:/proc/self/fd/1"]
        await self._launch(vm, command, console=vm.console_log)
        await self._run_once_loaded(vm)

    async def _restore(self, vm: Vm) -> None:
        command = [*self._command(vm), "-serial", "null", "-incoming", "fd:0"]
        await self._launch(vm, command, stdin=vm.jail / STATE_FILE)
        await self._run_once_loaded(vm)

    async def _save(self, vm: Vm, destination: Path) -> None:
        async with self._monitor(vm) as monitor:
            # Despite its name, this is the one command that saves devices without memory.
            arguments = {"filename": jail.SAVED_STATE_FILE, "live": False}
            await monitor.execute("xen-save-devices-state", arguments)

        def copy() -> None:
            reflink(vm.jail / jail.SAVED_STATE_FILE, destination / STATE_FILE)
            # Successive snapshots come from one file, so that they share their unchanged blocks.
            if not (accumulated := jail.accumulated_memory(vm)).exists():
                jail.begin_accumulating(vm)
            (pid,) = vm.cgroup.pids()
            copy_changed_pages(pid, jail.original_memory(vm), accumulated)
            reflink(accumulated, destination / MEMORY_FILE)

        await in_thread(copy)

    async def _run_once_loaded(self, vm: Vm) -> None:
        async def has_started() -> bool:
            # Until QEMU listens there is nothing to reach; `_wait_until` notices if it has died.
            with suppress(VmmError):
                async with self._monitor(vm) as monitor:
                    # While the state is still loading, this means "run when it has loaded".
                    await monitor.execute("cont")
                    status = await monitor.execute("query-status")
                    return isinstance(status, dict) and status["status"] == "running"
            return False

        await self._wait_until(vm, has_started)

    @asynccontextmanager
    async def _monitor(self, vm: Vm) -> AsyncIterator[QMPClient]:
        monitor = QMPClient(vm.id)
        try:
            try:
                async with self._while_working(vm):
                    with jail.socket_path(vm, API_SOCKET) as path:
                        await monitor.connect(path)
                    yield monitor
            finally:
                await monitor.disconnect()
        except (QMPError, OSError, EOFError) as error:
            raise VmmError(f"A QEMU monitor command failed: {error}") from error

    def _command(self, vm: Vm) -> list[str]:
        memory = f"{vm.size.memory_mib}M"
        command = [
            self._program,
            *("-name", vm.id, "-nodefaults", "-no-user-config", "-display", "none"),
            *("-S", "-no-reboot", "-accel", "tcg,tb-size=64"),
            *("-machine", "microvm,memory-backend=ram,suppress-vmdesc=on,pic=off,rtc=on"),
            *("-cpu", "Nehalem-v1", "-smp", str(vm.size.vcpus), "-m", memory),
            *("-object", f"memory-backend-file,id=ram,size={memory},mem-path={MEMORY_FILE}"),
            *("-global", "migration.send-configuration=off"),
            *("-qmp", f"unix:{API_SOCKET},server=on,wait=off"),
            *("-sandbox", "on,obsolete=deny,spawn=deny", *self._confinement(vm)),
        ]
        for name in DRIVE_FILES:
            access = (
                "readonly=on"
                if name == AGENT_DRIVE_FILE
                else "cache=unsafe,werror=report,discard=unmap"
            )
            command += ["-drive", f"id={name},file={name},format=raw,if=none,{access}"]
            command += ["-device", f"virtio-blk-device,drive={name}"]
        return [
            *command,
            *("-netdev", f"tap,id=net,ifname={network.TAP_NAME},script=no,downscript=no"),
            *("-device", f"virtio-net-device,netdev=net,mac={network.GUEST_MAC}"),
            *("-chardev", f"socket,id=channel,path={CHANNEL_SOCKET},server=on,wait=off"),
            *("-device", "virtio-serial-device,max_ports=2"),
            *("-device", f"virtserialport,chardev=channel,name={SERIAL_PORT_NAME}"),
            *("-device", "virtio-rng-device"),
            # With free page reporting, QEMU would punch holes in the memory file that clones share.
            *("-device", "virtio-balloon-device"),
        ]

    def _confinement(self, vm: Vm) -> list[str]:
        """Return the options that make QEMU drop root and enter the jail after opening files."""
        release = tuple(map(int, self.version.split(".")))
        user = f"{vm.uid}:{vm.uid}"
        return [
            *(("-run-with", "chroot=.") if release >= (8, 1) else ("-chroot", ".")),
            *(("-run-with", f"user={user}") if release >= (9, 1) else ("-runas", user)),
        ]


def clock_arguments() -> str:
    """Return kernel arguments that skip clock calibration.

    On a busy machine an emulated kernel cannot calibrate its clock, and hangs trying.
    """
    return f"tsc_early_khz={round(float(cpu_fact('cpu MHz')) * 1000)} tsc=reliable no_timer_check"
