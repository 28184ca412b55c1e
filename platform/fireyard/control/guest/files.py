"""A sandbox's files. The agent does the work, as the user that the caller names."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fireyard.control.guest.client import Guest
from fireyard.control.guest.streams import Stream
from fireyard.guest.framing import WINDOW_BYTES, WINDOWS_IN_FLIGHT
from fireyard.model.errors import Code, GuestError, InvalidRequestError
from fireyard.model.fields import Page
from fireyard.model.files import FileEntry, FileEvent, MakeDirectory, MakeSymlink, MoveFile
from fireyard.model.guest_protocol.call import invalid_reply
from fireyard.model.guest_protocol.files import (
    DownloadOpen,
    DownloadRead,
    FileDescribe,
    FileList,
    FileMakeDirectory,
    FileMakeSymlink,
    FileMove,
    FileRemove,
    UploadCommit,
    UploadOpen,
    UploadWrite,
    WatchOpen,
    WatchRead,
)


@dataclass(frozen=True)
class Download:
    """A file that is open for reading."""

    entry: FileEntry
    _stream: Stream
    _whole_content: bytes | None

    async def read(self, start: int, end: int) -> AsyncIterator[bytes]:
        """Yield the bytes from `start` up to, but not including, `end`."""
        if self._whole_content is not None:
            yield self._whole_content[start:end]
            return
        windows = (
            asyncio.create_task(self._window(offset, min(WINDOW_BYTES, end - offset)))
            for offset in range(start, end, WINDOW_BYTES)
        )
        with _in_flight() as reads:
            reads.extend(islice(windows, WINDOWS_IN_FLIGHT - 1))
            while reads:
                reads.extend(islice(windows, 1))
                data = await reads.popleft()
                self._stream.require_authorised()
                yield data

    async def _window(self, offset: int, length: int) -> bytes:
        reply = await self._stream.guest.call(
            DownloadRead(stream=self._stream.id, offset=offset, length=length)
        )
        if len(reply.data) != length:
            raise GuestError(Code.STREAM_LOST, f"{self.entry.path} shrank while it was read.")
        return reply.data


async def open_download(stream: Stream, path: str, user: str | None) -> Download:
    """Open a file for reading. A small file's content arrives in the same call."""
    guest = stream.guest
    stream.is_held_by_agent = True
    reply = await guest.call_once(
        DownloadOpen(
            stream=stream.id,
            lease_seconds=stream.lease_seconds,
            path=guest.locate(path),
            user=guest.user_or_default(user),
        )
    )
    entry = FileEntry(**reply.model_dump())
    stream.is_held_by_agent = entry.size > WINDOW_BYTES
    if stream.is_held_by_agent:
        return Download(entry, stream, None)
    if len(reply.data) != entry.size:
        raise invalid_reply()
    return Download(entry, stream, reply.data)


async def upload(
    stream: Stream,
    path: str,
    user: str | None,
    mode: str | None,
    size: int | None,
    body: AsyncIterator[bytes],
) -> FileEntry:
    """Replace the file with `body`. If the body is cut short, the old file is unchanged."""
    guest = stream.guest
    stream.is_held_by_agent = True
    await guest.call_once(
        UploadOpen(
            stream=stream.id,
            lease_seconds=stream.lease_seconds,
            path=guest.locate(path),
            user=guest.user_or_default(user),
            mode=_bits(mode),
            size=size,
        )
    )
    offset, unsent = 0, bytearray()
    with _in_flight() as writes:
        while (received := await next_part(stream, body)) is not None:
            unsent += received
            while len(unsent) > WINDOW_BYTES:
                while len(writes) == WINDOWS_IN_FLIGHT or (writes and writes[0].done()):
                    await writes.popleft()
                window = bytes(unsent[:WINDOW_BYTES])
                write = UploadWrite(stream=stream.id, offset=offset, data=window)
                writes.append(asyncio.create_task(guest.call(write)))
                del unsent[:WINDOW_BYTES]
                offset += WINDOW_BYTES
        while writes:
            await writes.popleft()
    entry = await guest.call_once(UploadCommit(stream=stream.id, offset=offset, data=bytes(unsent)))
    stream.is_held_by_agent = False
    return entry


async def all_at_once(content: bytes) -> AsyncIterator[bytes]:
    """Wrap bytes as an upload body with one part."""
    yield content


async def watch(
    stream: Stream, path: str, user: str | None, recursive: bool
) -> AsyncIterator[FileEvent]:
    """Start watching a directory, and return an iterator of later changes."""
    guest = stream.guest
    stream.is_held_by_agent = True
    await guest.call_once(
        WatchOpen(
            stream=stream.id,
            lease_seconds=stream.lease_seconds,
            path=guest.locate(path),
            user=guest.user_or_default(user),
            recursive=recursive,
        )
    )

    async def changes() -> AsyncIterator[FileEvent]:
        offset = 0
        while True:
            stream.require_authorised()
            reply = await stream.guest.call_if_awake(
                WatchRead(stream=stream.id, offset=offset, wait=stream.wait_seconds)
            )
            for event in reply.events if reply else ():
                offset += 1
                yield FileEvent(type=event.type, path=event.path)

    return changes()


async def describe(guest: Guest, path: str, user: str | None) -> FileEntry:
    """Return a file's metadata, without following a final symbolic link."""
    return await guest.call(FileDescribe(path=guest.locate(path), user=guest.user_or_default(user)))


async def list_directory(
    guest: Guest, path: str, user: str | None, position: int, limit: int
) -> Page[FileEntry]:
    """Return one page of a directory. The first page is at `position` 0."""
    listing = await guest.call(
        FileList(
            path=guest.locate(path),
            user=guest.user_or_default(user),
            position=position,
            limit=limit,
        )
    )
    cursor = None if listing.position is None else str(listing.position)
    return Page[FileEntry](items=listing.items, next_cursor=cursor)


async def make_directory(guest: Guest, request: MakeDirectory) -> FileEntry:
    """Create a directory and its parents, unless they exist."""
    return await guest.call(
        FileMakeDirectory(
            path=guest.locate(request.path),
            mode=_bits(request.mode),
            user=guest.user_or_default(request.user),
        )
    )


async def make_symlink(guest: Guest, request: MakeSymlink) -> FileEntry:
    """Create or replace a symbolic link."""
    return await guest.call(
        FileMakeSymlink(
            path=guest.locate(request.path),
            target=request.target,
            user=guest.user_or_default(request.user),
        )
    )


async def move(guest: Guest, request: MoveFile, idempotency_key: str | None) -> FileEntry:
    """Move a file or directory."""
    return await guest.call_once(
        FileMove(
            source=guest.locate(request.source),
            destination=guest.locate(request.destination),
            user=guest.user_or_default(request.user),
        ),
        idempotency_key,
    )


async def remove(
    guest: Guest, path: str, user: str | None, recursive: bool, idempotency_key: str | None
) -> None:
    """Remove a file or directory."""
    await guest.call_once(
        FileRemove(path=guest.locate(path), user=guest.user_or_default(user), recursive=recursive),
        idempotency_key,
    )


async def next_part(stream: Stream, body: AsyncIterator[bytes]) -> bytes | None:
    """Return the next part of an upload, or None at its end. Raises if the client stalls."""
    try:
        async with asyncio.timeout(stream.stall_seconds):
            part = await anext(body, None)
    except TimeoutError:
        detail = f"body: no bytes arrived for {stream.stall_seconds:g} seconds."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "body") from None
    stream.require_authorised()
    return part


@contextmanager
def _in_flight() -> Iterator[deque[asyncio.Task[Any]]]:
    """Yield a queue for calls to the guest. Calls that are left in the queue are cancelled."""
    calls: deque[asyncio.Task[Any]] = deque()
    try:
        yield calls
    finally:
        for call in calls:
            call.cancel()  # This also silences the error of a call that has failed.


def _bits(mode: str | None) -> int | None:
    return None if mode is None else int(mode, 8)
