"""Describing one changed file, in the form of `FileChange`."""

import difflib
import io
import json
import os
import stat
from collections.abc import Iterator

from .errors import printable
from .tree_changes import Change, File

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}
_NO_NEWLINE = "\n\\ No newline at end of file\n"


class _NoPatchError(Exception):
    """The argument says why a file gets no patch."""


class Describer:
    """Adds notes to changes, and patches while the budget for patches lasts."""

    def __init__(self, file_bytes: int, budget_bytes: int) -> None:
        self._file_bytes = file_bytes
        self._budget_bytes = budget_bytes
        self._makes_patches = budget_bytes > 0

    def describe(self, change: Change) -> dict[str, str | None]:
        """Return the change's fields."""
        before, after = change.before, change.after
        notes, patch = list(_notes(before, after)), None
        if self._makes_patches:
            try:
                patch = self._patch(change) or None
            except _NoPatchError as reason:
                notes.append(str(reason))
        return {
            "path": printable(change.path),
            "change": "modified" if before and after else "added" if after else "removed",
            "patch": patch,
            "note": "; ".join(notes) or None,
        }

    def _patch(self, change: Change) -> str:
        old, new = self._lines(change.before), self._lines(change.after)
        names = [
            _header_name(side + change.path) if file else "/dev/null"
            for side, file in (("a", change.before), ("b", change.after))
        ]
        lines = difflib.unified_diff(old, new, names[0], names[1])
        patch = "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines)
        self._budget_bytes -= len(json.dumps(patch))
        return patch

    def _lines(self, file: File | None) -> list[str]:
        if file is None or file.kind != stat.S_IFREG:
            return []
        if file.status.st_size > self._file_bytes:
            raise _NoPatchError("too large for a patch")
        if self._budget_bytes <= 0:
            raise _NoPatchError("no patch, because the diff has too many")
        with open(file.location, "rb") as opened:
            content = opened.read()
        try:
            text = content.decode()
        except UnicodeDecodeError:
            raise _NoPatchError("binary") from None
        if "\0" in text:
            raise _NoPatchError("binary")
        return io.StringIO(text, newline="\n").readlines()


def _notes(before: File | None, after: File | None) -> Iterator[str]:
    old, new = (_kind(file) if file else None for file in (before, after))
    if not (before and after):
        if (kind := old or new) != "file":
            yield str(kind)
        return
    if old != new:
        yield f"was a {old}, is a {new}"
        return
    modes = [f"{stat.S_IMODE(file.status.st_mode):o}" for file in (before, after)]
    owners = [f"{file.status.st_uid}:{file.status.st_gid}" for file in (before, after)]
    for name, (first, second) in (("mode", modes), ("owner", owners)):
        if first != second:
            yield f"{name} {first} to {second}"
    if before.attributes != after.attributes:
        yield "extended attributes"


def _kind(file: File) -> str:
    kind = _KINDS.get(file.kind, "special file")
    return f"{kind} to {printable(os.readlink(file.location))}" if kind == "link" else kind


def _header_name(path: str) -> str:
    """Quote a name that could otherwise end its line, and forge the rest of the patch."""
    name = printable(path)
    return name if name.isprintable() else json.dumps(name, ensure_ascii=False)
