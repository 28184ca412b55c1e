"""A sandbox's files."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import BinaryIO

from fireyard.client import trees
from fireyard.client.events import ACCEPT_EVENTS, read_events
from fireyard.client.transport import Call, Transport
from fireyard.model import limits
from fireyard.model.errors import Code, NotFoundError, UnavailableError
from fireyard.model.files import FileEntry, FileEvent


class AsyncFiles:
    """A sandbox's files. Use `Sandbox.files`.

    A relative path starts at the template's WORKDIR, or else at the user's home. `user` is the user
    to act as, and defaults to the template's user. A method raises `NotFoundError`
    (`file_not_found`) if a path that it needs is missing, and `ForbiddenError`
    (`permission_denied`) if the user lacks permission.
    """

    def __init__(self, transport: Transport, sandbox_path: str) -> None:
        self._transport = transport
        self._path = f"{sandbox_path}/files"

    async def write(
        self,
        path: str,
        content: str | bytes | BinaryIO,
        *,
        mode: int | None = None,
        user: str | None = None,
    ) -> FileEntry:
        """Create or overwrite a file, and create any missing parent directories.

        `content` is text, bytes, or an open binary file, which is streamed. Once all of `content`
        has arrived, the effect is that of `cat > path`. `mode` sets the permissions, such as
        `0o755`.

        Raises `DiskFullError` if the sandbox's disk has no room.
        """
        body = RetryableBody(content.encode() if isinstance(content, str) else content)
        query = {"path": path, "mode": _octal(mode), "user": user}
        call = Call("PUT", self._path, query, content=body.from_start, headers=body.headers)
        return await self._transport.fetch(FileEntry, call)

    async def read(
        self, path: str, *, start: int = 0, end: int | None = None, user: str | None = None
    ) -> bytes:
        """Return a file's bytes, from `start` up to but not including `end`.

        Raises `RangeError` if `start` is past the end of the file.
        """
        return b"".join([part async for part in self.stream(path, start=start, end=end, user=user)])

    async def read_text(self, path: str, *, user: str | None = None) -> str:
        """Return a whole file as text. Raises `UnicodeDecodeError` if the file is not UTF-8."""
        return (await self.read(path, user=user)).decode()

    async def stream(
        self, path: str, *, start: int = 0, end: int | None = None, user: str | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Yield a file's bytes in pieces, for a file that is too large to `read` into memory.

        Raises `UnavailableError` if the connection is lost partway.
        """
        if start < 0 or (end is not None and end < start):
            raise ValueError(f"{start} to {end} is not a range of bytes")
        if start == end:
            return
        is_part = start > 0 or end is not None
        headers = {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if is_part else {}
        call = Call("GET", self._path, {"path": path, "user": user}, headers=headers)
        async with self._transport.open(call) as response:
            async for part in response.aiter_bytes():
                yield part

    async def stat(self, path: str, *, user: str | None = None) -> FileEntry:
        """Describe a file, directory or link. A symbolic link is described, not followed."""
        call = Call("GET", f"{self._path}/stat", {"path": path, "user": user})
        return await self._transport.fetch(FileEntry, call)

    async def exists(self, path: str, *, user: str | None = None) -> bool:
        """Return whether anything exists at `path`."""
        try:
            await self.stat(path, user=user)
        except NotFoundError as error:
            if error.code != Code.FILE_NOT_FOUND:
                raise
            return False
        return True

    def list(self, path: str = ".", *, user: str | None = None) -> AsyncGenerator[FileEntry, None]:
        """Yield the entries of a directory."""
        return self._transport.each(FileEntry, f"{self._path}/list", path=path, user=user)

    async def mkdir(
        self, path: str, *, mode: int | None = None, user: str | None = None
    ) -> FileEntry:
        """Create a directory and any missing parents.

        Raises `ConflictError` (`file_exists`) if something other than a directory is at `path`.
        """
        return await self._post("mkdir", path=path, mode=_octal(mode), user=user)

    async def symlink(self, path: str, target: str, *, user: str | None = None) -> FileEntry:
        """Create a symbolic link at `path` that points to `target`."""
        return await self._post("symlink", path=path, target=target, user=user)

    async def move(self, source: str, destination: str, *, user: str | None = None) -> FileEntry:
        """Move or rename a file or directory, and create any missing parents of `destination`.

        Raises `ConflictError` if `destination` is a directory that is not empty.
        """
        return await self._post("move", source=source, destination=destination, user=user)

    async def remove(self, path: str, *, recursive: bool = False, user: str | None = None) -> None:
        """Remove a file, a link or an empty directory. `recursive=True` removes a whole tree.

        Raises `ConflictError` (`directory_not_empty`) for a directory with entries, unless
        `recursive` is set.
        """
        query = {"path": path, "recursive": recursive, "user": user}
        await self._transport.send(Call("DELETE", self._path, query))

    @asynccontextmanager
    async def watch(
        self, path: str, *, recursive: bool = False, user: str | None = None
    ) -> AsyncIterator[AsyncGenerator[FileEvent, None]]:
        """Watch a directory, as a context manager that gives an iterator of `FileEvent`.

        The iterator yields every change made since the block was entered, and waits for more.
        `recursive=True` includes subdirectories.

        The iterator raises `UnavailableError` if the connection is lost.
        """
        query = {"path": path, "recursive": recursive, "user": user}
        call = Call("GET", f"{self._path}/watch", query, headers=ACCEPT_EVENTS)
        async with self._transport.open(call) as response:

            async def changes() -> AsyncGenerator[FileEvent, None]:
                async for event in read_events(response):
                    if event.event == "change":
                        yield FileEvent.model_validate_json(event.data)
                raise self._transport.lost("the watch was cut off")

            async with aclosing(changes()) as iterator:
                yield iterator

    async def upload(
        self,
        local: str | os.PathLike[str],
        remote: str,
        *,
        exclude: Sequence[str] = (),
        user: str | None = None,
    ) -> trees.Copied:
        """Copy a local file or directory into the sandbox, as `cp -r` would.

        Permissions, modification times and symbolic links are kept. If `remote` is a directory, the
        copy goes inside it. To copy only the contents of `src`, as when you repeat a copy, write
        `"src/."`. `exclude` has names like `.git` or `*.pyc`, and paths like `docs/build`.

        Raises `OSError` if `local` cannot be read.
        """
        return await trees.upload(
            self._transport, self._path, os.fspath(local), remote, exclude, user
        )

    async def download(
        self,
        remote: str,
        local: str | os.PathLike[str],
        *,
        exclude: Sequence[str] = (),
        user: str | None = None,
    ) -> trees.Copied:
        """Copy a file or directory out of the sandbox, as `cp -r` would.

        If `local` is a directory, the copy goes inside it. Nothing in the sandbox can make the copy
        write outside its destination. `exclude` and `"src/."` work as for `upload`.

        Raises `OSError` if `local` cannot be written, and `UnavailableError` if the connection is
        lost partway.
        """
        return await trees.download(
            self._transport, self._path, remote, os.fspath(local), exclude, user
        )

    async def _post(self, action: str, **body: object) -> FileEntry:
        call = Call("POST", f"{self._path}/{action}", json=body)
        return await self._transport.fetch(FileEntry, call)


class RetryableBody:
    """A request body that can be sent again from its start, when the request is retried."""

    def __init__(self, content: bytes | BinaryIO) -> None:
        self.headers: dict[str, str] = {}
        self._content = content
        self._start: int | None = None
        self._was_read = False
        if not isinstance(content, bytes) and content.seekable():
            self._start = content.tell()
            if size := content.seek(0, os.SEEK_END) - self._start:
                self.headers["Content-Length"] = str(size)

    def from_start(self) -> bytes | AsyncIterator[bytes]:
        """Return the content for one attempt. Raise if a pipe has already been partly read."""
        if isinstance(self._content, bytes):
            return self._content
        if self._start is not None:
            self._content.seek(self._start)
        elif self._was_read:
            detail = "The upload was cut off, and its source cannot be read a second time."
            raise UnavailableError(Code.UNREACHABLE, detail)
        return self._read(self._content)

    async def _read(self, file: BinaryIO) -> AsyncIterator[bytes]:
        self._was_read = True
        while part := await asyncio.to_thread(file.read, limits.MIB):
            yield part


def _octal(mode: int | None) -> str | None:
    return None if mode is None else f"{mode:03o}"
