"""Writing files and folders so that a crash leaves the old one or the new one, never half."""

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
_PARTIAL_SUFFIX = ".partial"


def write_atomically(path: Path, text: str, durable: bool = True) -> None:
    """Replace `path`. Only its owner can read the new file."""
    partial = path.with_name(path.name + _PARTIAL_SUFFIX)
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    partial.replace(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill. It takes the name `path` only when it is whole and on the disk."""
    partial = begin_folder(path)
    try:
        yield partial
        commit_folder(partial, path)
    finally:
        remove_tree(partial)


def begin_folder(path: Path) -> Path:
    partial = path.with_name(path.name + _PARTIAL_SUFFIX)
    remove_tree(partial)
    partial.mkdir(parents=True)
    return partial


def commit_folder(partial: Path, path: Path) -> None:
    for file in partial.iterdir():
        _sync(file)
    partial.rename(path)
    _sync(path.parent)


def discard_folder(path: Path) -> Path:
    """Take its name away at once. The caller removes what this returns."""
    return path.rename(path.with_name(f"{path.name}.{secrets.token_hex(4)}{_PARTIAL_SUFFIX}"))


def is_partial(path: Path) -> bool:
    return path.name.endswith(_PARTIAL_SUFFIX)


def remove_tree(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path)


def open_untrusted(path: Path, flags: int) -> int:
    """Open a name in a folder that a VMM can write, where it may have put a link or a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def reflink(source: Path, destination: Path) -> None:
    """Make a new file that shares the source's blocks until either is written."""
    with open(open_untrusted(source, os.O_RDONLY), "rb") as old, open(destination, "xb") as new:
        fcntl.ioctl(new, _FICLONE, old.fileno())


def reflink_over(source: Path, destination: Path) -> None:
    """Like `reflink`, onto a shorter file that another process may have open."""
    with source.open("rb") as old, open(open_untrusted(destination, os.O_WRONLY), "wb") as new:
        fcntl.ioctl(new, _FICLONE, old.fileno())


def disable_copy_on_write(folder: Path) -> None:
    """Let files made below `folder` be rewritten in place, so that VM disks do not fragment."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        (flags,) = struct.unpack("i", fcntl.ioctl(descriptor, _FS_IOC_GETFLAGS, bytes(4)))
        fcntl.ioctl(descriptor, _FS_IOC_SETFLAGS, struct.pack("i", flags | _FS_NOCOW_FL))
    finally:
        os.close(descriptor)


def make_sparse_file(path: Path, size: int) -> None:
    with path.open("xb") as file:
        file.truncate(size)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait until no other process is inside a block on the same path."""
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
