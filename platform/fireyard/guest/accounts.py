"""The image's users and groups, parsed from /etc. The agent cannot load the image's C library."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from . import linux
from .errors import CallError, translating_os_errors
from .framing import UNBOUND


@dataclass(frozen=True)
class Account:
    """A user of the image. With `is_unbound`, file access bypasses permission checks."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    shell: str
    is_unbound: bool = False

    def resolve(self, path: str) -> str:
        """Make a path absolute, as this user's shell would just after logging in."""
        if path == "~" or path.startswith("~/"):
            path = path[2:] or "."
        return os.path.join(self.home, path)

    @contextmanager
    def accessing_files(self) -> Iterator[None]:
        """Make the current thread access files as this user, until the block ends."""
        linux.set_thread_file_identity(self.uid, self.gid, self.groups)
        try:
            if self.is_unbound:
                linux.regain_thread_capabilities()
            yield
        finally:
            linux.set_thread_file_identity(0, 0, ())


_ROOT = Account("root", 0, 0, (0,), "/", "/bin/sh")


def find_account(name: str) -> Account:
    """Look up a user written as in a Dockerfile: a name or uid, with an optional `:group`."""
    user, _, group = name.removeprefix(UNBOUND).partition(":")
    account = replace(_find_user(user), is_unbound=name.startswith(UNBOUND))
    if not group:
        return account
    gid = find_group(group)
    return replace(account, gid=gid, groups=(gid,))


def find_group(name: str) -> int:
    """Return the gid for a group's name or number."""
    for entry, _, gid, _ in _read_table("/etc/group", columns=4):
        if entry == name:
            return int(gid)
    if (number := 0 if name == _ROOT.name else _as_number(name)) is not None:
        return number
    raise CallError("user_not_found", f"The sandbox has no group named {name!r}.", "user")


def _find_user(name: str) -> Account:
    for entry, _, uid, gid, _, home, shell in _read_table("/etc/passwd", columns=7):
        if name in (entry, uid) and gid.isdecimal():
            groups = [
                int(group)
                for _, _, group, members in _read_table("/etc/group", columns=4)
                if entry in members.split(",")
            ]
            return Account(entry, int(uid), int(gid), (int(gid), *groups), home or "/", shell)
    if name == _ROOT.name:
        return _ROOT
    if (number := _as_number(name)) is not None:
        return replace(_ROOT, name=name, uid=number)
    raise CallError("user_not_found", f"The sandbox has no user named {name!r}.", "user")


def _as_number(name: str) -> int | None:
    return int(name) if name.isdecimal() and int(name) < 2**31 else None


@contextmanager
def accessing(path: str, user: str, field: str = "path") -> Iterator[str]:
    """Access `path` as `user`. Yield the absolute path, and name that path in any error."""
    account = find_account(user)
    absolute = account.resolve(path)
    with translating_os_errors(absolute, field), account.accessing_files():
        yield absolute


def user_names() -> dict[int, str]:
    """Return the user name for each uid."""
    return {int(row[2]): row[0] for row in reversed(_read_table("/etc/passwd", columns=7))}


def group_names() -> dict[int, str]:
    """Return the group name for each gid."""
    return {int(row[2]): row[0] for row in reversed(_read_table("/etc/group", columns=4))}


def _read_table(path: str, columns: int) -> list[list[str]]:
    try:
        with open(path, encoding="utf-8", errors="replace") as table:
            rows = [line.rstrip("\n").split(":") for line in table]
    except (FileNotFoundError, PermissionError):
        return []
    return [row for row in rows if len(row) == columns and row[2].isdecimal()]
