"""Reading from /proc how much a process has written, and which memory pages it has changed."""

import mmap
import os
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from fireyard.model import limits
from fireyard.packs.changes import compare_pages
from fireyard.system.files import punch_hole
from fireyard.worker.vmm import jail
from fireyard.worker.vmm.vm import Vm, VmmError

_ENTRY_BYTES = 8
_PAGES_PER_COPY = 64
_COPYING_THREADS = 2
# The top byte of an entry in /proc/PID/pagemap. A page that was written is no longer the file's.
_PRESENT, _SWAPPED, _FILE_BACKED = 0x80, 0x40, 0x20
_IS_CHANGED = bytes(
    bool(flags & (_PRESENT | _SWAPPED)) and not flags & _FILE_BACKED for flags in range(256)
)
_CHANGED_RUN = re.compile(b"\x01{1,%d}" % _PAGES_PER_COPY)
_ABSENT_RUN = re.compile(b"\x00+")


def written_bytes(pid: int) -> int:
    """Return a process's anonymous memory, which includes every mapped page that it changed."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"^(?:RssAnon|VmSwap):\s*(\d+) kB", status, re.M)))


def released_bytes(vm: Vm) -> int:
    """Return how much a snapshot may write beyond the VMM's `written_bytes`.

    When a guest frees memory, Firecracker maps fresh pages over that part of the memory file. They
    are not resident, but stay in its log of changed pages, so the next snapshot writes them.
    """
    memory_bytes = vm.size.memory_mib * limits.MIB
    if jail.unfinished_save(vm).exists():  # The next snapshot is a full one.
        return memory_bytes
    memory = jail.original_memory(vm)
    mappings = [mapping for pid in vm.cgroup.pids() for mapping in _find_mappings(pid, memory)]
    return max(0, memory_bytes - _total_bytes(mappings))


def disk_traffic_bytes(pid: int) -> int:
    """Return how many bytes a process has written to storage since it started."""
    counts = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return int(counts["write_bytes"])


def copy_changed_pages(pid: int, mapped: Path, destination: Path) -> None:
    """Update a copy of the `mapped` file with the process's changes, writing only what differs."""
    mappings = _find_mappings(pid, mapped)
    if _total_bytes(mappings) != mapped.stat().st_size:
        raise VmmError(f"Process {pid} does not map the whole of {mapped}.")
    runs = [
        (start + first, offset + first, length)
        for start, end, offset in mappings
        for first, length in _find_runs(pid, start, end, _CHANGED_RUN)
    ]

    def copy(share: int) -> None:
        with open(f"/proc/{pid}/mem", "rb", 0) as memory, destination.open("r+b") as image:
            for address, offset, length in runs[share::_COPYING_THREADS]:
                pages = os.pread(memory.fileno(), length, address)
                if len(pages) != length:
                    raise VmmError(f"Process {pid} ended while its memory was read.")
                saved = os.pread(image.fileno(), length, offset)
                for low, high, _, _ in compare_pages(pages, saved, 0):
                    image.seek(offset + low)
                    image.write(pages[low:high])

    with ThreadPoolExecutor(_COPYING_THREADS) as threads:
        list(threads.map(copy, range(_COPYING_THREADS)))


def drop_freed_pages(pid: int, mapped: Path, destination: Path) -> None:
    """Remove from a copy of the `mapped` file the pages that the guest has given back.

    Firecracker maps anonymous memory over a freed range, without marking it as changed. Until the
    guest uses such a page again, the page is not resident, and reads as zeros.
    """
    with destination.open("r+b") as image:
        for (start, end, offset), (next_start, _, next_offset) in pairwise(
            _find_mappings(pid, mapped)
        ):
            if next_start - start == next_offset - offset:  # Both are in one region of memory.
                gap = offset + end - start
                for first, length in _find_runs(pid, end, next_start, _ABSENT_RUN):
                    punch_hole(image.fileno(), gap + first, gap + first + length)


def _find_runs(pid: int, start: int, end: int, run: re.Pattern[bytes]) -> list[tuple[int, int]]:
    """Return the offset from `start`, and the length, of each run of pages that matches."""
    with open(f"/proc/{pid}/pagemap", "rb") as pagemap:
        pagemap.seek(start // mmap.PAGESIZE * _ENTRY_BYTES)
        entries = pagemap.read((end - start) // mmap.PAGESIZE * _ENTRY_BYTES)
    changed = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(_IS_CHANGED)
    return [
        (found.start() * mmap.PAGESIZE, len(found[0]) * mmap.PAGESIZE)
        for found in run.finditer(changed)
    ]


def _find_mappings(pid: int, mapped: Path) -> list[tuple[int, int, int]]:
    status = mapped.stat()
    found = []
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        addresses, _, offset, _, inode, *_ = line.split()
        if int(inode) == status.st_ino and line.endswith(b"/" + os.fsencode(mapped.name)):
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            found.append((start, end, int(offset, 16)))
    return found


def _total_bytes(mappings: list[tuple[int, int, int]]) -> int:
    return sum(end - start for start, end, _ in mappings)
