"""Both ends of a build's COPY: `python -m fireyard_agent.copying pack|unpack|mkdir JSON`.

This is a separate program, so that the agent need not load it. The two ends exchange a tar whose
names are relative to the destination. A cached step's snapshot keeps its version of this program,
so after changing an argument, raise `_KEY_VERSION` in `control/builds/stages.py`.
"""

import glob
import json
import os
import posixpath
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable

from .accounts import find_account, find_group
from .errors import CallError
from .framing import BUILD_FOLDER, IS_A_SOURCE

_ATTRIBUTE = "SCHILY.xattr."
_BUFFER_BYTES = 256 * 1024
_BUSYBOX = "/.fireyard/busybox"

Ids = tuple[int, int]


def pack(sources: list[str]) -> None:
    """Write a tar of the files that `sources` match to stdout."""
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", bufsize=_BUFFER_BYTES) as archive:
        for pattern in sources:
            pattern = os.path.join("/", pattern)
            matches = [pattern] if os.path.exists(pattern) else _matches(pattern)
            if not matches and not set(pattern) & set("*?["):
                raise SystemExit(f"{pattern}: there is no such file in that stage.")
            for match in matches:
                source = os.path.realpath(match)
                if os.path.isdir(source):
                    _add(archive, source, ".", os.stat(source).st_dev)
                else:
                    _add(archive, source, os.path.basename(match), None)


def unpack(destination: str, owner: str | None, mode: str | None) -> None:
    """Unpack the tar on stdin at `destination`, with Docker's rules for COPY."""
    ids = ids_of(owner) if owner else None
    folders = []
    placed: dict[str, str] = {}
    is_taken = False
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|", bufsize=_BUFFER_BYTES) as archive:
        for member in archive:
            name = posixpath.normpath("/" + member.name)[1:]
            path = os.path.join(destination, name)
            if is_taken:
                raise SystemExit(f"With several sources, write the destination as {destination}/")
            if IS_A_SOURCE in member.pax_headers and not is_for_a_folder(destination):
                path, is_taken = destination, True
            if not name:
                make_folders(destination, ids)
                continue
            make_folders(os.path.dirname(path), ids)
            _make(archive, member, path, placed)
            placed[name] = path
            if member.isdir():
                folders.append((member, path))
            elif not member.islnk():
                _set_metadata(member, path, ids)
    for member, path in reversed(folders):
        _set_metadata(member, os.path.realpath(path), ids)
    if mode:
        change_modes(mode, [path for path in placed.values() if not os.path.islink(path)])


def change_modes(mode: str, paths: list[str]) -> None:
    """Apply an octal or symbolic mode, such as `+x`, to each path."""
    names = b"\0".join(map(os.fsencode, paths))
    command = [_BUSYBOX, "xargs", "-0r", _BUSYBOX, "chmod", "--", mode]
    if subprocess.run(command, input=names, umask=0, check=False).returncode:
        raise SystemExit(f"--chmod={mode} could not be applied.")


def mkdir(path: str, user: str) -> None:
    """Create a folder and its parents, owned by `user`, unless the folder exists."""
    if not os.path.isdir(path):
        account = find_account(user)
        make_folders(path, (account.uid, account.gid))


def _matches(pattern: str) -> list[str]:
    return sorted(glob.glob(pattern.replace("[^", "[!"), include_hidden=True))


def _add(archive: tarfile.TarFile, path: str, name: str, device: int | None) -> None:
    """Add a named file if `device` is None. Otherwise add a tree, without leaving that device."""
    member = archive.gettarinfo(path, name)
    if member is None or path in ("/.fireyard", BUILD_FOLDER):  # None means a socket.
        return None
    headers = {IS_A_SOURCE: "1"} if device is None else {}
    for attribute in os.listxattr(path, follow_symlinks=False):
        value = os.getxattr(path, attribute, follow_symlinks=False)
        headers[_ATTRIBUTE + attribute] = os.fsdecode(value)
    member.pax_headers, member.mtime = headers, int(member.mtime)
    if member.isreg():
        with open(path, "rb") as content:
            return archive.addfile(member, content)
    archive.addfile(member)
    if member.isdir() and os.stat(path).st_dev == device:
        for child in sorted(os.listdir(path)):
            _add(archive, os.path.join(path, child), posixpath.join(name, child), device)
    return None


def is_for_a_folder(destination: str) -> bool:
    """Return whether a COPY puts its files inside the destination, instead of at that path."""
    return destination.endswith("/") or os.path.isdir(destination)


def ids_of(owner: str) -> Ids:
    """Parse `--chown`. As in Docker, a user with no group also determines the group."""
    user, _, group = owner.partition(":")
    account = find_account(user)
    if group:
        return account.uid, find_group(group)
    return account.uid, account.uid if user.isdecimal() else account.gid


def make_folders(path: str, ids: Ids | None) -> None:
    """Create a folder and its missing parents, owned by `ids` or else by root."""
    if not os.path.isdir(path := path.rstrip("/") or "/"):
        make_folders(os.path.dirname(path), ids)
        os.mkdir(path, 0o755)
        os.chown(path, *(ids or (0, 0)))


def _make(
    archive: tarfile.TarFile, member: tarfile.TarInfo, path: str, placed: dict[str, str]
) -> None:
    if member.isdir() and os.path.isdir(path):
        return
    if os.path.lexists(path):
        os.unlink(path)
    if member.isdir():
        os.mkdir(path)
    elif member.issym():
        os.symlink(member.linkname, path)
    elif member.islnk():
        original = posixpath.normpath("/" + member.linkname)[1:]
        os.link(placed.get(original, original), path, follow_symlinks=False)
    elif member.isfifo():
        os.mkfifo(path)
    elif member.isdev():
        archive.makedev(member, path)
    elif content := archive.extractfile(member):
        with open(path, "xb") as file:
            shutil.copyfileobj(content, file, _BUFFER_BYTES)


def _set_metadata(member: tarfile.TarInfo, path: str, ids: Ids | None) -> None:
    os.lchown(path, *(ids or (member.uid, member.gid)))  # First, as chown clears capabilities.
    if member.issym():
        return
    os.chmod(path, member.mode)
    for header, value in member.pax_headers.items():
        if header.startswith(_ATTRIBUTE):
            os.setxattr(path, header.removeprefix(_ATTRIBUTE), os.fsencode(value))
    os.utime(path, (member.mtime, member.mtime))


if __name__ == "__main__":
    actions: dict[str, Callable[..., None]] = {"pack": pack, "unpack": unpack, "mkdir": mkdir}
    try:
        actions[sys.argv[1]](**json.loads(sys.argv[2]))
    except (OSError, CallError, tarfile.TarError) as error:
        raise SystemExit(str(error)) from None
