"""The calls that give a running VM another root disk, before any user has had the VM.

The agent and process 1 run from the agent's drive, so they keep running while the root changes.
"""

import errno
import os
import time
from contextlib import suppress
from pathlib import Path

from . import linux
from .accounts import find_account

_DEVICE = "/dev/vda"
_SECTORS = Path("/sys/block/vda/size")
_SECTOR_BYTES = 512
_NEXT = "/.fireyard-next"
_CARRIED_OVER = ("/.fireyard", "/proc", "/sys", "/dev")
_MODULES = "/lib/modules"
_NO_ACCESS_TIMES, _MOVE, _RECURSIVE = 0x400, 0x2000, 0x4000
_PRIVATE, _SHARED = 0x40000, 0x100000
_POLL_SECONDS = 0.002
_RELEASE_SECONDS = 10


def prepare() -> None:
    """Set up what programs expect of the root. Safe to repeat."""
    linux.mount("", "/", "", _RECURSIVE | _SHARED, "")  # Container engines need this.
    with suppress(OSError):  # The link exists, or the image has a file in the way.
        os.makedirs(_MODULES, exist_ok=True)  # The image's own modprobe looks here.
        release = os.uname().release
        os.symlink(f"/.fireyard{_MODULES}/{release}", f"{_MODULES}/{release}")


def unmount() -> None:
    """Move to an empty root, and fail unless the kernel has let go of the root disk."""
    if _is_on_disk():
        _switch_to("tmpfs", "tmpfs", 0, "")
    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        try:
            return os.close(os.open(_DEVICE, os.O_RDONLY | os.O_EXCL))
        except OSError as error:  # The kernel may finish a detached mount in the background.
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)


def mount(*, size_bytes: int, user: str) -> None:
    """Make the root disk the root, once it has its new size. Fail if the disk lacks `user`."""
    if not _is_on_disk():
        while int(_SECTORS.read_text()) * _SECTOR_BYTES != size_bytes:
            time.sleep(_POLL_SECONDS)
        _switch_to(_DEVICE, "ext4", _NO_ACCESS_TIMES, "noinit_itable")
    prepare()
    find_account(user)


def _is_on_disk() -> bool:
    return os.stat("/").st_dev == os.stat(_DEVICE).st_rdev


def _switch_to(source: str, kind: str, flags: int, options: str) -> None:
    linux.mount("", "/", "", _RECURSIVE | _PRIVATE, "")  # A shared mount cannot be moved.
    os.mkdir(_NEXT)
    linux.mount(source, _NEXT, kind, flags, options)
    for path in _CARRIED_OVER:
        os.makedirs(_NEXT + path, exist_ok=True)
    for path in _CARRIED_OVER:
        linux.mount(path, _NEXT + path, "", _MOVE, "")
    os.chdir(_NEXT)
    linux.pivot_root(".", ".")  # This moves every process, and puts the old root on top.
    linux.detach(".")
    os.chdir("/")
