"""Comparing two snapshots' disks in a disposable VM.

The VM starts from this host's own boot snapshot, so neither its kernel nor its agent has ever run
a user's code. The host only finds which blocks differ, and never interprets them.
"""

import asyncio
import os
from array import array
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from fireyard.model import limits
from fireyard.model.errors import Code, ConflictError, GuestError, TooLargeError
from fireyard.model.guest_protocol.disks import DiskCompare, DiskMountPair, DiskReadChanges
from fireyard.model.history import CompareSnapshots
from fireyard.packs.changes import find_changes
from fireyard.system.files import open_untrusted, reflink_over
from fireyard.system.threads import in_thread
from fireyard.worker.agent.channel import GuestChannel
from fireyard.worker.boot.snapshots import BootSnapshots
from fireyard.worker.machines import Machines
from fireyard.worker.storage.snapshots import LocalSnapshots
from fireyard.worker.vmm import drives
from fireyard.worker.vmm.vm import ROOT_DISK_FILE, VOLUME_FILES, Vm

_DRIVES = VOLUME_FILES[:2]
_MOST_RANGES = 65_536
_ADVICE = "Compare steps that are closer, or give a `path`."


class Differ:
    """Lists the files that differ between two snapshots of one sandbox."""

    def __init__(
        self, machines: Machines, boot_snapshots: BootSnapshots, snapshots: LocalSnapshots
    ) -> None:
        self._machines = machines
        self._boot_snapshots = boot_snapshots
        self._snapshots = snapshots

    async def compare(self, request: CompareSnapshots, tenant: str) -> list[bytes]:
        """Return each `FileChange`, as JSON that has not been validated."""
        lines: list[bytes] = []
        async with (
            self._snapshots.fetched(request.before, request.release, tenant) as before,
            self._snapshots.fetched(request.after, request.release, tenant) as after,
        ):
            paths = ["/", *request.volume_paths]
            for mounted_at, *disks in zip(paths, _disks_in(before), _disks_in(after), strict=True):
                if not disks[0].samefile(disks[1]):
                    lines += await self._compare_disks(request, mounted_at, disks, lines, tenant)
        return lines

    async def _compare_disks(
        self,
        request: CompareSnapshots,
        mounted_at: str,
        disks: list[Path],
        found: list[bytes],
        tenant: str,
    ) -> list[bytes]:
        sizes = [disk.stat().st_size for disk in disks]
        bounds = {
            "files": limits.DIFF_FILES - len(found),
            "patched_file_bytes": limits.PATCHED_FILE_BYTES,
            "patch_bytes": limits.PATCH_BYTES if request.with_patches else 0,
        }
        failed = f"The disk at {mounted_at} could not be compared"
        async with self._boot_snapshots.disposable_vm(max(sizes), tenant) as (vm, channel):
            for disk, drive in zip(disks, _DRIVES, strict=True):
                await in_thread(partial(reflink_over, disk, vm.jail / drive))
                await self._machines.driver.announce_size(vm, drive)
            try:
                async with asyncio.timeout(limits.DIFF_SECONDS):
                    await channel.call(DiskMountPair(sizes=sizes))
                    ranges = await in_thread(partial(_find_changed_ranges, vm))
                    call = DiskCompare(
                        mounted_at=mounted_at, path=request.path, limits=bounds, data=ranges
                    )
                    if not (await channel.call(call)).is_complete:
                        raise _too_large(f"more than {limits.DIFF_FILES} files")
                    return await _read_changes(channel, limits.DIFF_BYTES - sum(map(len, found)))
            except TimeoutError:
                detail = f"{failed} within {limits.DIFF_SECONDS} seconds. {_ADVICE}"
                raise ConflictError(Code.DIFF_FAILED, detail) from None
            except GuestError as error:
                raise ConflictError(Code.DIFF_FAILED, f"{failed}. {error.detail}") from error
            except ConflictError as error:  # The VM's kernel panics at the first inconsistency.
                detail = f"{failed}, because its filesystem is corrupt in one of the steps."
                raise ConflictError(Code.DIFF_FAILED, detail) from error


def pack_ranges(ranges: Iterable[tuple[int, int]], most: int = _MOST_RANGES) -> bytes:
    """Encode sorted ranges. Near ranges are joined until there are few enough, which is safe."""
    bounds, gap = array("Q"), 0
    for start, end in ranges:
        _append(bounds, start, end, gap)
        while len(bounds) > 2 * most:
            finer, bounds, gap = bounds, array("Q"), max(2 * gap, 4 * limits.KIB)
            for pair in zip(finer[::2], finer[1::2], strict=True):
                _append(bounds, *pair, gap)
    return bounds.tobytes()


def _append(bounds: "array[int]", start: int, end: int, gap: int) -> None:
    if bounds and start - bounds[-1] <= gap:
        bounds[-1] = end
    else:
        bounds.extend((start, end))


def _disks_in(snapshot: Path) -> list[Path]:
    return [snapshot / ROOT_DISK_FILE, *drives.list_images(snapshot)]


def _find_changed_ranges(vm: Vm) -> bytes:
    with (
        open(open_untrusted(vm.jail / _DRIVES[0], os.O_RDONLY), "rb") as before,
        open(open_untrusted(vm.jail / _DRIVES[1], os.O_RDONLY), "rb") as after,
    ):
        changes = find_changes(after.fileno(), before.fileno())
        return pack_ranges((change.start, change.end) for change in changes)


async def _read_changes(channel: GuestChannel, most_bytes: int) -> list[bytes]:
    result = bytearray()
    while part := (await channel.call(DiskReadChanges(offset=len(result)))).data:
        result += part
        if len(result) > most_bytes:
            raise _too_large(
                f"more than {limits.DIFF_BYTES // limits.MIB} MiB of names and patches"
            )
    return bytes(result).splitlines()


def _too_large(what: str) -> TooLargeError:
    return TooLargeError(Code.DIFF_TOO_LARGE, f"The diff has {what}. {_ADVICE}")
