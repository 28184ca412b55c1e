"""The `file.*` calls that act on names: stat, list, move, remove, and making folders and links."""

import errno
import os
import shutil
import stat
from typing import Any

from . import linux
from .accounts import accessing, group_names, user_names
from .attributes import details_of
from .contents import STAGING_PREFIX
from .errors import CallError, printable
from .framing import WINDOW_BYTES

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


class Describer:
    """Builds file entries. The user and group tables are read once, for all entries."""

    def __init__(self, in_detail: bool = False) -> None:
        self._in_detail = in_detail
        self._users = user_names()
        self._groups = group_names()

    def __call__(self, path: str, status: os.stat_result) -> dict[str, Any]:
        """Return the entry for a path, in the form of `FileEntry`."""
        kind = _TYPES.get(stat.S_IFMT(status.st_mode), "other")
        return {
            "path": printable(os.path.normpath(path)),
            "type": kind,
            "size": status.st_size,
            "mode": stat.S_IMODE(status.st_mode),
            "owner": self._users.get(status.st_uid) or str(status.st_uid),
            "group": self._groups.get(status.st_gid) or str(status.st_gid),
            "modified_at": status.st_mtime,
            "target": printable(os.readlink(path)) if kind == "symlink" else None,
            **(details_of(path, status) if self._in_detail else {}),
        }


def describe(*, path: str, user: str, in_detail: bool = False) -> dict[str, Any]:
    """Return a file's entry, without following a final symbolic link."""
    with accessing(path, user) as path:
        return Describer(in_detail)(path, os.lstat(path))


def list_directory(
    *, path: str, user: str, position: int, limit: int, in_detail: bool = False
) -> dict[str, Any]:
    """List one page. Positions are the kernel's, so a page costs the same in any directory."""
    describe_entry = Describer(in_detail)
    entries: list[dict[str, Any]] = []
    text_length = 0
    more = False
    with accessing(path, user) as path:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name, following in linux.read_directory(descriptor, position):
                if more := len(entries) == limit or text_length > WINDOW_BYTES:
                    break
                position = following
                child = os.path.join(path, name)
                try:
                    entry = describe_entry(child, os.lstat(child))
                except FileNotFoundError:  # Removed since the directory was read.
                    continue
                entries.append(entry)
                text_length += len(entry["path"]) + len(entry["target"] or "")
                if in_detail:
                    text_length += len(entry["real_path"] or "") + len(str(entry["labels"]))
        finally:
            os.close(descriptor)
    entries.sort(key=lambda entry: entry["path"])
    return {"items": entries, "position": position if more else None}


def make_directory(*, path: str, user: str, mode: int | None) -> dict[str, Any]:
    """Create a directory and its parents, unless they exist."""
    with accessing(path, user) as path:
        os.makedirs(path, exist_ok=True)
        if mode is not None:
            os.chmod(path, mode)
        return Describer()(path, os.stat(path))


def make_symlink(*, path: str, target: str, user: str) -> dict[str, Any]:
    """Create or replace a symbolic link."""
    with accessing(path, user) as path:
        make_parents(path)
        if os.path.islink(path):
            os.unlink(path)
        os.symlink(target, path)
        return Describer()(path, os.lstat(path))


def move(*, source: str, destination: str, user: str) -> dict[str, Any]:
    """Move a file or directory, across filesystems if necessary."""
    with accessing(source, user, "source") as source:
        os.lstat(source)
    with accessing(destination, user, "destination") as destination:
        make_parents(destination)
        try:
            os.rename(source, destination)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _move_across_filesystems(source.rstrip("/"), destination.rstrip("/"))
        return Describer()(destination, os.lstat(destination))


def remove(*, path: str, user: str, recursive: bool) -> None:
    """Remove a file or directory. A symbolic link is removed, and never followed."""
    with accessing(path, user) as path:
        path = path.rstrip("/")  # With a slash, a link would stand for what it points to.
        if os.path.basename(path) in ("", ".", ".."):
            detail = "The root directory, `~`, `.` and `..` cannot be removed."
            raise CallError("invalid_path", detail, "path")
        if _is_directory(path) and not recursive:
            os.rmdir(path)
        else:
            _remove_all(path)


def _move_across_filesystems(source: str, destination: str) -> None:
    """Copy and then delete. Neither path changes until the copy is complete."""
    if not os.access(os.path.dirname(source), os.W_OK, effective_ids=True):
        raise CallError("permission_denied", f"{printable(source)}: Permission denied.", "source")
    staging = os.path.join(os.path.dirname(destination), STAGING_PREFIX + os.urandom(8).hex())
    try:
        if _is_directory(source):
            shutil.copytree(source, staging, symlinks=True)
        else:
            shutil.copy2(source, staging, follow_symlinks=False)
        os.rename(staging, destination)
    finally:
        if os.path.lexists(staging):
            _remove_all(staging)
    _remove_all(source)


def _is_directory(path: str) -> bool:
    return stat.S_ISDIR(os.lstat(path).st_mode)


def _remove_all(path: str) -> None:
    (shutil.rmtree if _is_directory(path) else os.unlink)(path)


def make_parents(path: str) -> None:
    """Create the missing directories above `path`."""
    parent = os.path.dirname(path.rstrip("/")) or "/"
    if not os.path.lexists(parent):
        os.makedirs(parent, exist_ok=True)
