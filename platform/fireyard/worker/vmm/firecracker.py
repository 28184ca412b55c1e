"""The driver for Firecracker, run under its jailer with the default seccomp filter."""

import asyncio
import resource
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

from fireyard.guest.framing import VSOCK_PORT
from fireyard.model import limits
from fireyard.model.bundle import AGENT_DRIVE_FILE, INITRAMFS_FILE, KERNEL_FILE
from fireyard.system.files import reflink
from fireyard.system.threads import in_thread
from fireyard.worker import network
from fireyard.worker.settings import WorkerTuning
from fireyard.worker.vmm import jail, logs
from fireyard.worker.vmm.driver import Connection, Driver, kernel_arguments
from fireyard.worker.vmm.pages import drop_freed_pages
from fireyard.worker.vmm.vm import (
    API_SOCKET,
    CHANNEL_SOCKET,
    DRIVE_FILES,
    MEMORY_FILE,
    STATE_FILE,
    Vm,
    VmmError,
)

_GUEST_CID = 3
_ENTROPY_BYTES_PER_SECOND = 64 * limits.KIB
_FAULT_BYTES = 4096
# A guest writes its page cache out in bursts of 4 KiB requests.
_DISK_BURST_SECONDS = 30


class Firecracker(Driver):
    """Drives Firecracker through its API socket. `releases` maps versions to their folders."""

    name = "firecracker"
    min_overhead_mib = 128

    def __init__(self, releases: dict[str, Path], tuning: WorkerTuning) -> None:
        super().__init__(tuning)
        self._releases = releases
        self.versions = list(releases)
        self._disk_limiter = {
            "bandwidth": _per_second(tuning.vm_disk_mib_per_second * limits.MIB),
            "ops": _per_second(tuning.vm_disk_operations_per_second, _DISK_BURST_SECONDS),
        }
        network_limiter = {"bandwidth": _per_second(tuning.vm_network_mib_per_second * limits.MIB)}
        self._network_limiters = dict.fromkeys(
            ("rx_rate_limiter", "tx_rate_limiter"), network_limiter
        )
        self.snapshot_traits = ""

    async def pause(self, vm: Vm) -> None:
        """Stop the VM's vCPUs."""
        await self._request(vm, "PATCH", {"/vm": {"state": "Paused"}})

    async def resume(self, vm: Vm) -> None:
        """Let the VM's vCPUs run."""
        await self._request(vm, "PATCH", {"/vm": {"state": "Resumed"}})

    async def grow_root_disk(self, vm: Vm, size_bytes: int) -> None:
        """Also raise the jailer's limit on the size of files."""
        for pid in vm.cgroup.pids():
            if resource.prlimit(pid, resource.RLIMIT_FSIZE)[0] < size_bytes:
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (size_bytes, size_bytes))
        await super().grow_root_disk(vm, size_bytes)

    async def announce_size(self, vm: Vm, drive_file: str) -> None:
        """Make Firecracker reopen the drive's file, and tell the guest the new size."""
        drive = f"drive{DRIVE_FILES.index(drive_file)}"
        change = {"drive_id": drive, "path_on_host": drive_file}
        await self._request(vm, "PATCH", {f"/drives/{drive}": change})

    async def connect(self, vm: Vm) -> Connection:
        """Open a stream to the agent's vsock port."""
        reader, writer = await super().connect(vm)
        try:
            writer.write(f"CONNECT {VSOCK_PORT}\n".encode())
            if await reader.readexactly(3) != b"OK ":
                raise ConnectionRefusedError("Firecracker refused the vsock connection")
            await reader.readuntil(b"\n")
        except BaseException:
            writer.close()
            raise
        return reader, writer

    async def _boot(self, vm: Vm) -> None:
        await self._start_jailer(vm, console=vm.console_log)
        for number, name in enumerate(DRIVE_FILES):
            await self._add_drive(vm, f"drive{number}", name)
        configuration = {
            "/machine-config": {
                "vcpu_count": vm.size.vcpus,
                "mem_size_mib": vm.size.memory_mib,
                "track_dirty_pages": True,
            },
            "/boot-source": {
                "kernel_image_path": KERNEL_FILE,
                "initrd_path": INITRAMFS_FILE,
                "boot_args": f"{kernel_arguments('vsock')} reboot=k",
            },
            "/network-interfaces/eth0": {
                "iface_id": "eth0",
                "host_dev_name": network.TAP_NAME,
                "guest_mac": network.GUEST_MAC,
                **self._network_limiters,
            },
            "/vsock": {"guest_cid": _GUEST_CID, "uds_path": CHANNEL_SOCKET},
            "/entropy": {"rate_limiter": {"bandwidth": _per_second(_ENTROPY_BYTES_PER_SECOND)}},
            "/balloon": {"amount_mib": 0, "deflate_on_oom": True, "free_page_reporting": True},
            "/actions": {"action_type": "InstanceStart"},
        }
        await self._request(vm, "PUT", configuration)

    async def _add_drive(self, vm: Vm, drive_id: str, name: str) -> None:
        path, is_read_only = f"/drives/{drive_id}", name == AGENT_DRIVE_FILE
        drive = {
            "drive_id": drive_id,
            "path_on_host": name,
            "is_root_device": False,  # The initramfs mounts the root disk.
            "is_read_only": is_read_only,
            # A VM does not outlive its host, so a flush to the host's disk would save nothing.
            "cache_type": "Unsafe",
            "rate_limiter": self._disk_limiter,
        }
        if not is_read_only:
            with suppress(VmmError):  # A release that cannot discard rejects the field.
                return await self._request(vm, "PUT", {path: drive | {"discard": True}})
        return await self._request(vm, "PUT", {path: drive})

    async def _restore(self, vm: Vm) -> None:
        # A user's code runs from here on, and could fill any file that received the console.
        await self._start_jailer(vm, console=None)
        load = {
            "snapshot_path": STATE_FILE,
            "mem_backend": {"backend_type": "File", "backend_path": MEMORY_FILE},
            "track_dirty_pages": True,
            "resume_vm": True,
        }
        await self._request(vm, "PUT", {"/snapshot/load": load})
        # A snapshot has the rate limits of the host that first booted the VM.
        drives = (f"drive{number}" for number in range(len(DRIVE_FILES)))
        rate_limits = {
            f"/drives/{drive}": {"drive_id": drive, "rate_limiter": self._disk_limiter}
            for drive in drives
        }
        interface = {"iface_id": "eth0", **self._network_limiters}
        await self._request(vm, "PATCH", {**rate_limits, "/network-interfaces/eth0": interface})

    async def _save(self, vm: Vm, destination: Path) -> None:
        # Firecracker writes only the pages changed since its last snapshot. Those pages accumulate
        # on a private copy of the first memory file, so the copy is always a complete image.
        accumulated = jail.accumulated_memory(vm)
        if not accumulated.exists():
            await in_thread(lambda: jail.begin_accumulating(vm))
        unfinished = jail.unfinished_save(vm)
        create = {
            "snapshot_type": "Full" if unfinished.exists() else "Diff",
            "snapshot_path": jail.SAVED_STATE_FILE,
            "mem_file_path": jail.SAVED_MEMORY_FILE,
        }
        unfinished.touch()
        try:
            await self._request(vm, "PUT", {"/snapshot/create": create})
        except BaseException:
            jail.stop_accumulating(vm)  # The accumulated file may be what filled the disk.
            raise
        unfinished.unlink()
        for pid in vm.cgroup.pids():
            await in_thread(partial(drop_freed_pages, pid, jail.original_memory(vm), accumulated))
        await asyncio.to_thread(reflink, accumulated, destination / MEMORY_FILE)
        await asyncio.to_thread(reflink, vm.jail / jail.SAVED_STATE_FILE, destination / STATE_FILE)

    async def _start_jailer(self, vm: Vm, console: Path | None) -> None:
        programs = self._releases[vm.vmm_version]
        largest_other_file = max(vm.size.memory_mib, vm.largest_volume_mib) * limits.MIB
        largest_file = max(vm.disk_bytes, largest_other_file)
        # The jailer inherits its cgroup and network namespace, so it needs no option for either.
        command = [
            str(programs / "jailer"),
            *("--id", vm.id, "--exec-file", str(programs / "firecracker")),
            *("--uid", str(vm.uid), "--gid", str(vm.uid)),
            # The jailer appends firecracker/<id>/root, which is how a VM's folder is laid out.
            *("--chroot-base-dir", str(vm.folder.parents[1])),
            *("--resource-limit", f"fsize={largest_file}", "--new-pid-ns"),
            *("--", "--api-sock", API_SOCKET, "--level", "Warning"),
            *("--log-path", logs.open_in_jail(vm)),  # The default is the guest's console.
        ]
        await self._launch(vm, command, console)

        async def is_listening() -> bool:
            try:
                with jail.socket_path(vm, API_SOCKET) as path:
                    _, writer = await asyncio.open_unix_connection(path)
            except (FileNotFoundError, ConnectionRefusedError):
                return False
            writer.close()
            return True

        await self._wait_until(vm, is_listening)

    async def _request(self, vm: Vm, method: str, bodies: dict[str, Any]) -> None:
        """Send each body to its path, in order."""
        try:
            with jail.socket_path(vm, API_SOCKET) as socket:
                # aiohttp's default limit of five minutes would cut off a large snapshot.
                api = aiohttp.ClientSession(
                    connector=aiohttp.UnixConnector(socket), timeout=aiohttp.ClientTimeout()
                )
                async with api, self._while_working(vm):
                    for path, body in bodies.items():
                        await _send(api, method, path, body)
        except (aiohttp.ClientError, OSError) as error:
            raise VmmError(f"Firecracker did not answer: {error}") from error


async def _send(api: aiohttp.ClientSession, method: str, path: str, body: object) -> None:
    async with api.request(method, f"http://vmm{path}", json=body) as response:
        if not response.ok:
            message = (await response.content.read(_FAULT_BYTES)).decode(errors="replace")
            raise VmmError(f"Firecracker refused {method} {path}: {message}")


def _per_second(tokens: int, burst_seconds: int = 1) -> dict[str, int]:
    return {"size": tokens * burst_seconds, "refill_time": 1000 * burst_seconds}
