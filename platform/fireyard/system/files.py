"""File operations: crash-safe writes, reflinks, hashes and locks.

After a crash, a file or folder that was being written is either the old version or the new.
"""

import ctypes
import fcntl
import hashlib
import os
import secrets
import shutil
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_FICLONE = 0x40049409
_FS_IOC_GETFLAGS = 0x80086601
_FS_IOC_SETFLAGS = 0x40086602
_FS_NOCOW_FL = 0x00800000
_PUNCH_HOLE_AND_KEEP_SIZE = 0x03
_PARTIAL_SUFFIX = ".partial"
_libc = ctypes.CDLL(None, use_errno=True)


def write_atomically(path: Path, text: str, durable: bool = True) -> None:
    """Replace `path` with a file that only its owner can read. `durable` adds an fsync."""
    partial = path.with_name(path.name + _PARTIAL_SUFFIX)
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    partial.replace(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which is renamed to `path` once it is complete and synced."""
    partial = begin_folder(path)
    try:
        yield partial
        commit_folder(partial, path)
    finally:
        remove_tree(partial)


def begin_folder(path: Path) -> Path:
    """Create and return an empty temporary folder, for `commit_folder` to rename to `path`."""
    partial = path.with_name(path.name + _PARTIAL_SUFFIX)
    remove_tree(partial)
    partial.mkdir(parents=True)
    return partial


def commit_folder(partial: Path, path: Path) -> None:
    """Sync the temporary folder's files to disk, and rename the folder to `path`."""
    for file in partial.iterdir():
        _sync(file)
    partial.rename(path)
    _sync(path.parent)


def discard_folder(path: Path) -> Path:
    """Rename a folder to a temporary name, and return that path for the caller to remove."""
    return path.rename(path.with_name(f"{path.name}.{secrets.token_hex(4)}{_PARTIAL_SUFFIX}"))


def is_partial(path: Path) -> bool:
    """Return whether the path is temporary: still being written, or about to be removed."""
    return path.name.endswith(_PARTIAL_SUFFIX)


def remove_tree(path: Path) -> None:
    """Remove a folder and its contents, if the folder exists."""
    if path.exists():
        shutil.rmtree(path)


def open_untrusted(path: Path, flags: int) -> int:
    """Open a file in a folder where a VMM may have put a symbolic link or a pipe instead."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def reflink(source: Path, destination: Path) -> None:
    """Make a new file that shares the source's blocks until either is written."""
    with open(open_untrusted(source, os.O_RDONLY), "rb") as old, open(destination, "xb") as new:
        fcntl.ioctl(new, _FICLONE, old.fileno())


def reflink_over(source: Path, destination: Path) -> None:
    """Reflink `source` onto an existing, shorter file that another process may have open."""
    with source.open("rb") as old, open(open_untrusted(destination, os.O_WRONLY), "wb") as new:
        fcntl.ioctl(new, _FICLONE, old.fileno())


def punch_hole(descriptor: int, start: int, end: int) -> None:
    """Make a range of an open file read as zeros, and free its blocks."""
    span = ctypes.c_int64(start), ctypes.c_int64(end - start)
    if _libc.fallocate(descriptor, _PUNCH_HOLE_AND_KEEP_SIZE, *span):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def disable_copy_on_write(folder: Path) -> None:
    """Let files made below `folder` be rewritten in place, so that VM disks do not fragment."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        (flags,) = struct.unpack("i", fcntl.ioctl(descriptor, _FS_IOC_GETFLAGS, bytes(4)))
        fcntl.ioctl(descriptor, _FS_IOC_SETFLAGS, struct.pack("i", flags | _FS_NOCOW_FL))
    finally:
        os.close(descriptor)


def make_sparse_file(path: Path, size: int) -> None:
    """Create a file of `size` zero bytes that takes no space."""
    with path.open("xb") as file:
        file.truncate(size)


def sha256_of(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path` for the block, waiting for any other holder."""
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
