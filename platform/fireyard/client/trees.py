"""Copies a file or a directory tree into or out of a sandbox, as one archive stream."""

import asyncio
import errno
import io
import os
import posixpath
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

from pydantic import ValidationError

from fireyard.client.transport import Call, Transport
from fireyard.guest import archives
from fireyard.guest.archives import Entry
from fireyard.model import limits
from fireyard.model.errors import (
    Code,
    GuestError,
    InvalidRequestError,
    NotFoundError,
    Problem,
    error_from_problem,
)

_LISTED_SKIPS = 1000


@dataclass
class Copied:
    """What an upload or a download transferred."""

    files: int = 0
    """The number of regular files."""
    bytes: int = 0
    """The total size of those files."""
    skipped: list[str] = field(default_factory=list)
    """The paths of the first 1,000 devices, pipes and sockets, which cannot be copied."""

    def _count(self, path: str, entry: Entry) -> None:
        self.files += entry.kind == "file"
        self.bytes += entry.size
        if entry.kind == "other" and len(self.skipped) < _LISTED_SKIPS:
            self.skipped.append(path)


async def upload(
    transport: Transport,
    files_path: str,
    local: str,
    remote: str,
    exclude: Sequence[str],
    user: str | None,
) -> Copied:
    """Copy `local` to `remote`, or into `remote` if that is a directory."""
    os.stat(local)  # A missing source fails before any request.
    if remote.endswith("/") or await _is_directory(transport, files_path, remote, user):
        folder, name = remote, _name_of(local)
    else:
        folder, name = posixpath.split(remote)
    copied = Copied()

    async def archive() -> AsyncIterator[bytes]:
        nonlocal copied
        copied = Copied()  # Each attempt counts from the start.
        parts = archives.pack(local, name, copied._count, _as_list(exclude))
        try:
            while batch := await asyncio.to_thread(_next_batch, parts):
                yield batch
        except archives.ArchiveError as error:
            raise OSError(str(error)) from error

    query = {"path": _as_bytes(folder or "."), "user": user}
    await transport.send(Call("PUT", f"{files_path}/archive", query, content=archive))
    return copied


async def download(
    transport: Transport,
    files_path: str,
    remote: str,
    local: str,
    exclude: Sequence[str],
    user: str | None,
) -> Copied:
    """Copy `remote` to `local`, or into `local` if that is a directory."""
    target = Path(local).resolve()
    if local.endswith(os.sep) or target.is_dir():
        target /= _name_of(remote)
    query = {"path": _as_bytes(remote), "exclude": _as_list(exclude) or None, "user": user}
    call = Call("GET", f"{files_path}/archive", query)
    async with transport.open(call) as response:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _BlockingBody(response.aiter_bytes()) as body:
            source = io.BufferedReader(body)
            return await asyncio.to_thread(unpack, source, str(target), remote, _as_list(exclude))


def unpack(source: IO[bytes], target: str, remote: str, exclude: Sequence[str] = ()) -> Copied:
    """Unpack a guest's archive of `remote` as `target`, and write nowhere else.

    The guest is hostile. The name that it gives the archive's root is ignored, no link is
    followed, and a directory is never replaced, so a checked directory stays a directory.
    """
    copied, reader = Copied(), archives.Reader(source)
    try:
        with closing(archives.Folders(target, follow_links=False)) as folders:
            for entry in reader:
                parts = archives.parts_of(entry.name.partition("/")[2])
                # A link as the root would redirect the next download to the same target.
                is_bad_link = entry.kind == "hardlink" or (entry.kind == "symlink" and not parts)
                if is_bad_link or not all(map(_is_one_name, parts)) or _is_excluded(parts, exclude):
                    raise archives.ArchiveError(f"The entry {entry.name!r} is not allowed.")
                if entry.kind == "directory":
                    folders.enter(parts, entry)
                elif entry.kind != "other":
                    path = os.path.join(folders.enter(parts[:-1]), parts[-1]) if parts else target
                    with archives.naming(path):
                        _replace(path, entry, reader)
                copied._count(posixpath.join(remote, *parts), entry)
    except archives.ArchiveError as error:
        raise GuestError(Code.GUEST_ERROR, f"The copy of {remote!r} failed. {error}") from error
    except archives.ReportedError as report:
        try:
            problem = Problem.model_validate_json(report.args[0])
        except ValidationError:
            raise GuestError(Code.GUEST_ERROR, f"The copy of {remote!r} failed.") from None
        raise error_from_problem(problem) from None
    return copied


def _replace(path: str, entry: Entry, reader: archives.Reader) -> None:
    """Create a file or a link. Renaming keeps the old file on failure, and follows no link."""
    if os.path.isdir(path) and not os.path.islink(path):
        raise IsADirectoryError(errno.EISDIR, "A directory is where the copy needs a file")
    partial = os.path.join(os.path.dirname(path), f".fireyard-{os.urandom(8).hex()}")
    try:
        if entry.kind == "symlink":
            os.symlink(entry.target, partial)
        else:
            with open(
                partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)
            ) as file:
                file.writelines(reader.content())
            os.chmod(partial, entry.mode)
        archives.set_time(partial, entry)
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)


class _BlockingBody(io.RawIOBase):
    """A response's body, for a thread to read. Create and close it on the event loop."""

    def __init__(self, parts: AsyncIterator[bytes]) -> None:
        self._parts = parts
        self._loop = asyncio.get_running_loop()
        self._unread = memoryview(b"")
        self._fetching: Future[bytes] | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._fetching = asyncio.run_coroutine_threadsafe(self._next(), self._loop)
            self._unread = memoryview(self._fetching.result())
        part, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)

    def close(self) -> None:
        """Make the thread's read fail, in case the download was cancelled."""
        super().close()
        if self._fetching:
            self._fetching.cancel()

    async def _next(self) -> bytes:
        return b"" if self.closed else await anext(self._parts, b"")


def _next_batch(parts: Iterator[bytes]) -> bytes:
    batch = bytearray()
    while len(batch) < limits.MIB and (part := next(parts, None)) is not None:
        batch += part
    return bytes(batch)


def _as_list(patterns: Sequence[str]) -> list[str]:
    """A lone string is one pattern. Its characters, which may include `*`, would exclude more."""
    return [patterns] if isinstance(patterns, str) else list(patterns)


def _is_excluded(parts: Sequence[str], exclude: Sequence[str]) -> bool:
    """Return whether the guest should have left out this path, or a folder that holds it."""
    paths = accumulate(parts, posixpath.join) if exclude else ()
    return any(archives.is_excluded(path, exclude) for path in paths)


def _is_one_name(part: str) -> bool:
    """Return False if this system would read `part` as more than a name, such as `C:` or `a\\b`."""
    return part == Path(part).name


def _name_of(path: str) -> str:
    """Return the name that a copy gets inside a directory. `tree/.` means only the contents."""
    name = os.path.basename(path.rstrip("/"))
    return "." if name in ("", "..", "~") else name


def _as_bytes(path: str) -> bytes:
    try:
        return path.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InvalidRequestError(Code.INVALID_PATH, f"{path!r} is not a valid path.") from None


async def _is_directory(transport: Transport, files_path: str, path: str, user: str | None) -> bool:
    inside = _as_bytes(f"{path}/.")
    # Both routes fail unless the path is a directory. Only `archive` takes any bytes.
    route = "stat" if inside.decode(errors="replace") == f"{path}/." else "archive"
    call = Call("GET", f"{files_path}/{route}", {"path": inside, "user": user})
    try:
        async with transport.open(call):
            return True
    except (NotFoundError, InvalidRequestError):
        return False
