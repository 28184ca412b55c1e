"""Walking two mounted trees, to find the files that differ."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from .inodes import InodeFilter

_READ_BYTES = 1024 * 1024


@dataclass(frozen=True)
class File:
    """A file, link, directory or special file in one of the trees."""

    location: str

    @cached_property
    def status(self) -> os.stat_result:
        """The file's own status. Links are never followed."""
        return os.lstat(self.location)

    @property
    def kind(self) -> int:
        """The file's type, as `stat.S_IFMT` gives it."""
        return stat.S_IFMT(self.status.st_mode)

    @cached_property
    def attributes(self) -> dict[str, bytes]:
        """The extended attributes, which include capabilities and access control lists."""
        names = os.listxattr(self.location, follow_symlinks=False)
        return {name: os.getxattr(self.location, name, follow_symlinks=False) for name in names}


@dataclass(frozen=True)
class Change:
    """A path that differs. A side is None if the path does not exist there."""

    path: str
    before: File | None
    after: File | None


def find_changes(
    roots: tuple[str, str], inodes: InodeFilter, mounted_at: str, within: str
) -> Iterator[Change]:
    """Yield the changes at or below `within`, each directory's files before its subdirectories.

    A change of times alone is no change. An added or removed directory is reported only if it is
    empty, because its files already show it.
    """
    top, wanted = mounted_at.rstrip("/"), within.rstrip("/") + "/"
    # Each item is a directory, whether it exists on each side, and whether its entries are equal.
    pending = [("", True, True, False)]
    while pending:
        folder, was_there, is_there, is_same = pending.pop()
        new = _entries(roots[1] + folder) if is_there else {}
        old = new if is_same else _entries(roots[0] + folder) if was_there else {}
        is_inside = f"{top}{folder}/".startswith(wanted)
        if is_inside and not (old or new) and was_there != is_there:
            yield _change(roots, top, folder, was_there, is_there)
        subfolders = []
        for name in sorted(old.keys() | new.keys()):
            path = f"{folder}/{name}"
            if not (is_inside or wanted.startswith(f"{top}{path}/")):
                continue
            number = new.get(name)
            if number and number == old.get(name) and (kind := inodes.unchanged_type(number)):
                if kind == stat.S_IFDIR:
                    subfolders.append((path, True, True, True))
                continue
            change = _change(roots, top, path, name in old, name in new)
            were_folders = [_is_folder(change.before), _is_folder(change.after)]
            # An empty directory that replaced a file, or the reverse, is reported below.
            if any(were_folders) and (all(were_folders) or not _is_empty_replacement(change)):
                subfolders.append((path, were_folders[0], were_folders[1], False))
            if f"{change.path}/".startswith(wanted) and _is_reported(change):
                yield change
        pending += reversed(subfolders)


def _entries(folder: str) -> dict[str, int]:
    with os.scandir(folder) as entries:
        return {entry.name: entry.inode() for entry in entries}


def _change(roots: tuple[str, str], top: str, path: str, was_there: bool, is_there: bool) -> Change:
    before, after = (File(root + path) for root in roots)
    return Change(top + path, before if was_there else None, after if is_there else None)


def _is_folder(file: File | None) -> bool:
    return file is not None and file.kind == stat.S_IFDIR


def _is_empty_replacement(change: Change) -> bool:
    before, after = change.before, change.after
    if before is None or after is None:
        return False
    return not _entries((before if _is_folder(before) else after).location)


def _is_reported(change: Change) -> bool:
    before, after = change.before, change.after
    if before is None or after is None:
        return not _is_folder(before or after)
    return (
        _metadata(before) != _metadata(after)
        or (before.kind == stat.S_IFLNK and _targets_differ(before, after))
        or (before.kind == stat.S_IFREG and _contents_differ(before, after))
    )


def _metadata(file: File) -> tuple[object, ...]:
    status = file.status
    return status.st_mode, status.st_uid, status.st_gid, status.st_rdev, file.attributes


def _targets_differ(before: File, after: File) -> bool:
    return os.readlink(before.location) != os.readlink(after.location)


def _contents_differ(before: File, after: File) -> bool:
    if before.status.st_size != after.status.st_size:
        return True
    with open(before.location, "rb") as old, open(after.location, "rb") as new:
        while part := old.read(_READ_BYTES):
            if part != new.read(_READ_BYTES):
                return True
    return False
