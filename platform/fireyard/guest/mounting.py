"""A build's RUN --mount: `python -m fireyard_agent.mounting mount|unmount JSON`.

The mounts last for one step. Afterwards, the files and folders that were made only to mount on are
removed, so that the template has no trace of a mount.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from . import linux
from .framing import BUILD_FOLDER, STEP_FOLDER

_READ_ONLY, _REMOUNT, _BIND = 0x1, 0x20, 0x1000
_JOURNAL = Path(STEP_FOLDER, "journal")


def mount(
    *,
    kind: str,
    source: str,
    target: str,
    is_read_only: bool,
    mode: int,
    uid: int,
    gid: int,
    size_bytes: int | None,
    content: str | None,
) -> None:
    """Mount a tmpfs, or bind `source`. A missing source is created, as a file if it has content."""
    os.makedirs(STEP_FOLDER, exist_ok=True)
    target = os.path.realpath(target)
    if kind != "tmpfs" and not os.path.lexists(source):
        if kind == "bind":
            raise SystemExit(f"The source of the mount at {target} does not exist.")
        if content is None:
            os.makedirs(source)
        else:
            Path(source).write_text(content)
        os.chown(source, uid, gid)
        os.chmod(source, mode)
    _make_mount_point(target, is_folder=kind == "tmpfs" or os.path.isdir(source))
    if kind == "tmpfs":
        linux.mount("tmpfs", target, "tmpfs", 0, f"size={size_bytes}" if size_bytes else "")
    else:
        linux.mount(source, target, "", _BIND, "")
    _record("mounted", target)
    if is_read_only:
        linux.mount("", target, "", _REMOUNT | _BIND | _READ_ONLY, "")


def unmount() -> None:
    """Undo every `mount` of this step. Only the cache mounts' folders stay."""
    for line in reversed(_JOURNAL.read_text().splitlines() if _JOURNAL.exists() else []):
        action, path = json.loads(line)
        # The step may have unmounted the path, or have put files of its own in a new folder.
        with suppress(OSError):
            {"mounted": linux.detach, "folder": os.rmdir, "file": os.unlink}[action](path)
    shutil.rmtree(STEP_FOLDER, ignore_errors=True)
    with suppress(OSError):
        os.rmdir(BUILD_FOLDER)


def _make_mount_point(path: str, is_folder: bool) -> None:
    if not os.path.exists(path):
        _make_mount_point(os.path.dirname(path), is_folder=True)
        (os.mkdir if is_folder else os.mknod)(path)
        _record("folder" if is_folder else "file", path)


def _record(action: str, path: str) -> None:
    with _JOURNAL.open("a") as journal:
        print(json.dumps([action, path]), file=journal)


if __name__ == "__main__":
    try:
        if sys.argv[1] == "mount":
            for options in json.loads(sys.argv[2])["mounts"]:
                mount(**options)
        else:
            unmount()
    except OSError as error:
        raise SystemExit(f"RUN --mount failed: {error}") from None
