"""A sandbox's files. The agent does the work, as the user that the caller names."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from fireyard.control.guest.client import Guest, read_reply, senseless_reply
from fireyard.control.guest.streams import Stream
from fireyard.guest.framing import WINDOW_BYTES, Message
from fireyard.model.errors import Code, GuestError, InvalidRequestError
from fireyard.model.fields import Model, Page
from fireyard.model.files import FileEntry, FileEvent, MakeDirectory, MakeSymlink, MoveFile


class _Listing(Model):
    items: list[FileEntry]
    position: int | None


class _Changes(Model):
    events: list[FileEvent]


@dataclass(frozen=True)
class Download:
    entry: FileEntry
    _stream: Stream
    _whole_content: bytes | None

    async def read(self, start: int, end: int) -> AsyncIterator[bytes]:
        if self._whole_content is not None:
            yield self._whole_content[start:end]
            return
        # The guest reads one window while another is on its way to the client.
        windows = (
            asyncio.create_task(self._window(offset, min(WINDOW_BYTES, end - offset)))
            for offset in range(start, end, WINDOW_BYTES)
        )
        ahead = next(windows, None)
        try:
            while window := ahead:
                ahead = next(windows, None)
                data = await window
                self._stream.require_authorised()
                yield data
        finally:
            if ahead:
                ahead.cancel()  # This also excuses one that has failed.

    async def _window(self, offset: int, length: int) -> bytes:
        reply = await self._stream.guest.call(
            "download.read", stream=self._stream.id, offset=offset, length=length
        )
        if len(reply.data) != length:
            raise GuestError(Code.STREAM_LOST, f"{self.entry.path} shrank while it was read.")
        return reply.data


async def open_download(stream: Stream, path: str, user: str | None) -> Download:
    reply = await _open(stream, "download.open", path, user)
    entry = read_reply(FileEntry, reply)
    stream.is_held_by_agent = entry.size > WINDOW_BYTES
    if stream.is_held_by_agent:
        return Download(entry, stream, None)
    if len(reply.data) != entry.size:
        raise senseless_reply()
    return Download(entry, stream, reply.data)


async def upload(
    stream: Stream,
    path: str,
    user: str | None,
    mode: str | None,
    size: int | None,
    body: AsyncIterator[bytes],
) -> FileEntry:
    """Replace the file with `body`. If that does not arrive whole, the old file stays."""
    await _open(stream, "upload.open", path, user, mode=_bits(mode), size=size)
    guest, offset, unsent = stream.guest, 0, bytearray()
    while (received := await next_part(stream, body)) is not None:
        unsent += received
        while len(unsent) > WINDOW_BYTES:
            window = bytes(unsent[:WINDOW_BYTES])
            await guest.call("upload.write", window, stream=stream.id, offset=offset)
            del unsent[:WINDOW_BYTES]
            offset += WINDOW_BYTES
    reply = await guest.call_once(
        "upload.commit", None, bytes(unsent), stream=stream.id, offset=offset
    )
    stream.is_held_by_agent = False
    return read_reply(FileEntry, reply)


async def all_at_once(content: bytes) -> AsyncIterator[bytes]:
    yield content


async def watch(
    stream: Stream, path: str, user: str | None, recursive: bool
) -> AsyncIterator[FileEvent]:
    """Begin to watch, and return the changes from now on."""
    await _open(stream, "watch.open", path, user, recursive=recursive)

    async def changes() -> AsyncIterator[FileEvent]:
        offset = 0
        while True:
            stream.require_authorised()
            reply = await stream.guest.call_if_awake(
                "watch.read", stream=stream.id, offset=offset, wait=stream.wait_seconds
            )
            for event in read_reply(_Changes, reply).events if reply else ():
                offset += 1
                yield event

    return changes()


async def describe(guest: Guest, path: str, user: str | None) -> FileEntry:
    reply = await guest.call(
        "file.describe", path=guest.locate(path), user=guest.user_or_default(user)
    )
    return read_reply(FileEntry, reply)


async def list_directory(
    guest: Guest, path: str, user: str | None, position: int, limit: int
) -> Page[FileEntry]:
    reply = await guest.call(
        "file.list",
        path=guest.locate(path),
        user=guest.user_or_default(user),
        position=position,
        limit=limit,
    )
    listing = read_reply(_Listing, reply)
    cursor = None if listing.position is None else str(listing.position)
    return Page[FileEntry](items=listing.items, next_cursor=cursor)


async def make_directory(guest: Guest, request: MakeDirectory) -> FileEntry:
    reply = await guest.call(
        "file.make_directory",
        path=guest.locate(request.path),
        mode=_bits(request.mode),
        user=guest.user_or_default(request.user),
    )
    return read_reply(FileEntry, reply)


async def make_symlink(guest: Guest, request: MakeSymlink) -> FileEntry:
    reply = await guest.call(
        "file.make_symlink",
        path=guest.locate(request.path),
        target=request.target,
        user=guest.user_or_default(request.user),
    )
    return read_reply(FileEntry, reply)


async def move(guest: Guest, request: MoveFile, idempotency_key: str | None) -> FileEntry:
    reply = await guest.call_once(
        "file.move",
        idempotency_key,
        source=guest.locate(request.source),
        destination=guest.locate(request.destination),
        user=guest.user_or_default(request.user),
    )
    return read_reply(FileEntry, reply)


async def remove(
    guest: Guest, path: str, user: str | None, recursive: bool, idempotency_key: str | None
) -> None:
    await guest.call_once(
        "file.remove",
        idempotency_key,
        path=guest.locate(path),
        user=guest.user_or_default(user),
        recursive=recursive,
    )


async def _open(
    stream: Stream, method: str, path: str, user: str | None, **options: int | None
) -> Message:
    stream.is_held_by_agent = True
    return await stream.guest.call_once(
        method,
        None,
        b"",
        stream=stream.id,
        lease_seconds=stream.lease_seconds,
        path=stream.guest.locate(path),
        user=stream.guest.user_or_default(user),
        **options,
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


def _bits(mode: str | None) -> int | None:
    return None if mode is None else int(mode, 8)
