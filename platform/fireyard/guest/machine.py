"""The `machine.*` calls, which prepare a VM before a snapshot and after a restore."""

import fcntl
import os
import re
import socket
import struct
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from . import linux
from .accounts import find_account
from .activity import ACTIVITY
from .errors import CallError
from .framing import WRITES_LOST
from .freezer import FREEZER
from .spawn import shell_argv

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_EXT4_IOC_RESIZE_FS = 0x40086610
_FITRIM = 0xC0185879
_REMOUNT, _NO_ACCESS_TIMES = 0x20, 0x400
_OWN_ADDRESS = "127.0.1.1"
_LARGEST_SLEW_NS = 100_000_000  # The kernel slews 0.5 ms in a second.


def refresh(*, time_ns: int, data: bytes) -> None:
    """Set the clock, reseed the generator whose state clones share, and thaw user processes."""
    time.clock_settime_ns(time.CLOCK_REALTIME, time_ns)
    with open("/dev/urandom", "wb") as pool:
        fcntl.ioctl(pool, _RNDADDENTROPY, struct.pack("ii", 8 * len(data), len(data)) + data)
        fcntl.ioctl(pool, _RNDRESEEDCRNG)
    FREEZER.thaw()


def adjust_clock(*, offset_ns: int = 0) -> dict[str, int]:
    """Add an offset to the clock, and return the time. A small offset is added gradually."""
    if abs(offset_ns) > _LARGEST_SLEW_NS:
        time.clock_settime_ns(time.CLOCK_REALTIME, time.time_ns() + offset_ns)
    elif offset_ns:
        linux.slew_clock(offset_ns // 1000)
    return {"time_ns": time.time_ns()}


def flush() -> None:
    """Write out and trim every filesystem, and fail if any write to a drive was lost."""
    ACTIVITY.note_flushing()
    os.sync()
    for path in _mounted_drives():
        try:
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except (FileNotFoundError, NotADirectoryError):  # Another mount hides the drive.
            continue
        try:
            linux.sync_filesystem(folder)
            _trim(folder)
        except OSError as error:
            detail = f"{WRITES_LOST} on {path}: {error.strerror}."
            raise CallError("guest_error", detail) from error
        finally:
            os.close(folder)


def rename(*, hostname: str, machine_id: str) -> None:
    """Set the hostname and the machine id."""
    socket.sethostname(hostname)
    _overwrite(Path("/etc/hostname"), f"{hostname}\n".encode())
    _overwrite(Path("/etc/machine-id"), f"{machine_id}\n".encode())
    # sudo waits for a name server unless the host's own name is listed.
    hosts = Path("/etc/hosts")
    lines = hosts.read_bytes().splitlines() if hosts.exists() else [b"127.0.0.1 localhost"]
    lines = [line for line in lines if not line.startswith(_OWN_ADDRESS.encode())]
    _overwrite(hosts, b"\n".join([*lines, f"{_OWN_ADDRESS} {hostname}\n".encode()]))


def grow_root_filesystem(*, size_bytes: int) -> None:
    """Grow the filesystem to fill the root disk. The host never parses a guest's filesystem."""
    root = os.open("/", os.O_RDONLY)
    try:
        blocks = size_bytes // os.fstatvfs(root).f_bsize
        # Under `noinit_itable` a resize zeroes every new inode table, which is 1/64 of the disk.
        # The number keeps the background zeroing from getting anywhere in the meantime.
        _remount_root("init_itable=100000")
        fcntl.ioctl(root, _EXT4_IOC_RESIZE_FS, struct.pack("Q", blocks))
        _trim(root)  # The first trim reads every block group. Later trims skip unchanged groups.
    finally:
        os.close(root)
        _remount_root("noinit_itable")


def warm_up(*, user: str) -> None:
    """Read what any first command needs into the page cache, which all clones will share."""
    find_account(user)
    shell = shell_argv("")
    if os.path.exists(shell[0]):
        subprocess.run(shell, env={"LANG": "C.UTF-8"}, stdin=subprocess.DEVNULL, check=False)
    rename(hostname="sandbox", machine_id="uninitialized")


def _trim(folder: int) -> None:
    """Tell the drive which blocks are free, so that deleted files are not stored."""
    with suppress(OSError):  # The drive is read-only, or its VMM cannot discard.
        fcntl.ioctl(folder, _FITRIM, struct.pack("QQQ", 0, 2**64 - 1, 0))


def _remount_root(options: str) -> None:
    linux.mount("/dev/vda", "/", "ext4", _REMOUNT | _NO_ACCESS_TIMES, options)


def _mounted_drives() -> list[str]:
    """Return the first mount point of each of the VM's drives."""
    paths: dict[bytes, str] = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        device, escaped, *_ = line.split(b" ")
        if device.startswith(b"/dev/vd"):
            path = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)
            paths.setdefault(device, os.fsdecode(path))
    return list(paths.values())


def _overwrite(path: Path, content: bytes) -> None:
    """Write in place, which needs no free block. Errors are ignored, so that a fork succeeds."""
    with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
        file.write(content)
        file.truncate()
