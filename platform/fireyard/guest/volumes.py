"""The `volume.mount` call."""

import os
import time
from contextlib import suppress
from pathlib import Path

from . import linux
from .accounts import find_account
from .errors import RefusalError, refusing_os_errors

_DEVICES = ("vdc", "vdd", "vde", "vdf")
_SECTOR_BYTES = 512
_READ_ONLY, _NO_ACCESS_TIMES = 0x1, 0x400
_POLL_SECONDS = 0.005


def mount(*, slot: int, path: str, size_bytes: int, read_only: bool, owner: str | None) -> None:
    """`owner` is given for a volume that has never been used."""
    device = _DEVICES[slot]
    sectors = Path("/sys/block", device, "size")
    while int(sectors.read_text()) * _SECTOR_BYTES != size_bytes:  # The kernel has yet to hear.
        time.sleep(_POLL_SECONDS)
    with refusing_os_errors(path):
        os.makedirs(path, exist_ok=True)
        if os.stat(path).st_dev != os.stat(f"/dev/{device}").st_rdev:  # A call may be repeated.
            _require_unused(os.path.realpath(path))
            flags = _NO_ACCESS_TIMES | (_READ_ONLY if read_only else 0)
            linux.mount_ext4(f"/dev/{device}", path, flags, "noinit_itable")
        if owner and not read_only:
            account = find_account(owner)
            os.chown(path, account.uid, account.gid)
            with suppress(FileNotFoundError):  # Many programs insist on an empty folder.
                os.rmdir(os.path.join(path, "lost+found"))


def _require_unused(folder: str) -> None:
    """A process that is already there would go on writing to the root disk, under the volume."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended.
            for link in (process / "cwd", *(process / "fd").iterdir()):
                if f"{os.readlink(link)}/".startswith(f"{folder}/"):
                    name = (process / "comm").read_text().strip()
                    detail = f"{name}, which the template started, is using {folder}."
                    raise RefusalError("invalid_path", f"{detail} Mount the volume elsewhere.")
