"""The system calls that Python's standard library lacks (x86-64)."""

import ctypes
import os
import struct
from collections.abc import Iterator, Sequence

_GETDENTS64 = 217
_SETGROUPS = 116
_SETRESUID = 117
_SETFSGID = 123
_CAPGET = 125
_CAPSET = 126
_CAPABILITY_VERSION_3 = 0x20080522
_INOTIFY_INIT1 = 294
_INOTIFY_ADD_WATCH = 254
_INOTIFY_RM_WATCH = 255
_PIVOT_ROOT = 155
_MOUNT = 165
_UMOUNT2, _MNT_DETACH = 166, 0x2
_SYNCFS = 306
_SETNS, _CLONE_NEWNET = 308, 0x40000000
_DIRENT = struct.Struct("=QqHB")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def _syscall(number: int, *arguments: object) -> int:
    result: int = _libc.syscall(number, *arguments)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def set_thread_file_identity(uid: int, gid: int, groups: Sequence[int]) -> None:
    """Set the identity for file access in this thread only. libc would set every thread's."""
    _syscall(_SETRESUID, -1, 0, -1)
    _syscall(_SETGROUPS, len(groups), (ctypes.c_uint * len(groups))(*groups))
    _syscall(_SETFSGID, gid)
    # This sets the filesystem uid too. That alone would not do: /proc/sys checks the effective uid.
    _syscall(_SETRESUID, -1, uid, -1)


def regain_thread_capabilities() -> None:
    """Restore the capabilities that a change of file identity drops from this thread."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    _syscall(_CAPGET, header, sets)
    sets[0], sets[3] = sets[1], sets[4]  # Two words, each of effective, permitted and inheritable.
    _syscall(_CAPSET, header, sets)


def read_directory(descriptor: int, position: int) -> Iterator[tuple[str, int]]:
    """Yield each name from `position` on, with the position that follows it."""
    os.lseek(descriptor, position, os.SEEK_SET)
    buffer = ctypes.create_string_buffer(32 * 1024)
    while length := _syscall(_GETDENTS64, descriptor, buffer, len(buffer)):
        records = buffer.raw
        start = 0
        while start < length:
            _, following, size, _ = _DIRENT.unpack_from(records, start)
            name = records[start + _DIRENT.size : start + size].partition(b"\0")[0]
            start += size
            if name not in (b".", b".."):
                yield os.fsdecode(name), following


def mount(source: str, path: str, kind: str, flags: int, options: str) -> None:
    """Mount, bind or remount a filesystem."""
    _syscall(_MOUNT, os.fsencode(source), os.fsencode(path), kind.encode(), flags, options.encode())


def pivot_root(new_root: str, put_old: str) -> None:
    """Change the root mount of every process that has the current root."""
    _syscall(_PIVOT_ROOT, os.fsencode(new_root), os.fsencode(put_old))


def detach(path: str) -> None:
    """Unmount a filesystem, even if a process still uses it."""
    _syscall(_UMOUNT2, os.fsencode(path), _MNT_DETACH)


def enter_network_namespace(descriptor: int) -> None:
    """Move this thread to another network namespace."""
    _syscall(_SETNS, descriptor, _CLONE_NEWNET)


def slew_clock(microseconds: int) -> None:
    """Speed the clock up or slow it down slightly, until it has gained this much."""
    _libc.adjtime((ctypes.c_long * 2)(*divmod(microseconds, 10**6)), None)


def sync_filesystem(descriptor: int) -> None:
    """Flush the filesystem that holds a file. Unlike `os.sync`, this reports write errors."""
    _syscall(_SYNCFS, descriptor)


def inotify_init() -> int:
    """Return a new, non-blocking inotify descriptor."""
    return _syscall(_INOTIFY_INIT1, os.O_NONBLOCK | os.O_CLOEXEC)


def inotify_add_watch(descriptor: int, path: str, mask: int) -> int:
    """Watch a path, and return the watch's number."""
    return _syscall(_INOTIFY_ADD_WATCH, descriptor, os.fsencode(path), mask)


def inotify_remove_watch(descriptor: int, watch: int) -> None:
    """Remove a watch."""
    _syscall(_INOTIFY_RM_WATCH, descriptor, watch)
