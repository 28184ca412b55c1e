"""A file's owner, mode, labels and real path."""

import os
import stat
from contextlib import suppress
from typing import Any

from .accounts import accessing
from .errors import printable

_LABEL_PREFIX = "user.e2b."


def details_of(path: str, status: os.stat_result) -> dict[str, Any]:
    """Return the extra fields of a detailed file entry."""
    is_link = stat.S_ISLNK(status.st_mode)
    return {
        "uid": status.st_uid,
        "gid": status.st_gid,
        "accessed_at": status.st_atime,
        "changed_at": status.st_ctime,
        "real_path": printable(os.path.realpath(path)) if is_link else None,
        "leads_to": _kind_at(path) if is_link else None,
        "labels": _labels_of(path),
    }


def resolve(*, path: str, user: str) -> dict[str, Any]:
    """Resolve `~` and symbolic links in a path, which need not exist."""
    with accessing(path, user) as path:
        return {"path": printable(os.path.realpath(path))}


def change(
    *,
    path: str,
    user: str,
    uid: int | None,
    gid: int | None,
    mode: int | None,
    labels: dict[str, str],
) -> None:
    """Change a file's owner and mode, and add labels. None leaves a value as it is."""
    with accessing(path, user) as path:
        os.stat(path)
        if (uid, gid) != (None, None):
            os.chown(path, -1 if uid is None else uid, -1 if gid is None else gid)
        if mode is not None:
            os.chmod(path, mode)
        for name, value in labels.items():
            os.setxattr(path, _LABEL_PREFIX + name, value.encode())


def _kind_at(path: str) -> str | None:
    return "directory" if os.path.isdir(path) else "file" if os.path.exists(path) else None


def _labels_of(path: str) -> dict[str, str]:
    with suppress(OSError):  # Not every filesystem has extended attributes.
        return {
            printable(name.removeprefix(_LABEL_PREFIX)): os.getxattr(path, name).decode(
                errors="replace"
            )
            for name in os.listxattr(path)
            if name.startswith(_LABEL_PREFIX)
        }
    return {}
