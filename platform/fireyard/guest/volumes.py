"""The `volume.mount` call."""

import os
import time
from contextlib import suppress
from pathlib import Path

from . import linux
from .accounts import find_account
from .errors import CallError, translating_os_errors

_DEVICES = ("vdc", "vdd", "vde", "vdf")
_SECTOR_BYTES = 512
_READ_ONLY, _NO_ACCESS_TIMES = 0x1, 0x400
_POLL_SECONDS = 0.005


def await_drive(slot: int, size_bytes: int) -> str:
    """Return the device of a volume drive, once the kernel has seen the drive's new size."""
    sectors = Path("/sys/block", _DEVICES[slot], "size")
    while int(sectors.read_text()) * _SECTOR_BYTES != size_bytes:
        time.sleep(_POLL_SECONDS)
    return f"/dev/{_DEVICES[slot]}"


def mount(*, slot: int, path: str, size_bytes: int, read_only: bool, owner: str | None) -> None:
    """Mount the volume in drive `slot`. `owner` is given only for a volume's first use."""
    device = await_drive(slot, size_bytes)
    with translating_os_errors(path):
        os.makedirs(path, exist_ok=True)
        if os.stat(path).st_dev != os.stat(device).st_rdev:  # A call may be repeated.
            _require_unused(os.path.realpath(path))
            flags = _NO_ACCESS_TIMES | (_READ_ONLY if read_only else 0)
            linux.mount(device, path, "ext4", flags, "noinit_itable")
        if owner and not read_only:
            account = find_account(owner)
            os.chown(path, account.uid, account.gid)
            with suppress(FileNotFoundError):  # Many programs insist on an empty folder.
                os.rmdir(os.path.join(path, "lost+found"))


def _require_unused(folder: str) -> None:
    """Fail if a process is using the folder, as its writes would still go to the root disk."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # The process has ended.
            for link in (process / "cwd", *(process / "fd").iterdir()):
                if f"{os.readlink(link)}/".startswith(f"{folder}/"):
                    name = (process / "comm").read_text().strip()
                    detail = f"{name}, which the template started, is using {folder}."
                    raise CallError("invalid_path", f"{detail} Mount the volume elsewhere.")
