"""Relay bodies and WebSocket messages, and mask any credential in a response."""

import asyncio
import codecs
import zlib
from collections.abc import Iterator
from dataclasses import replace

from wsproto.connection import CLIENT, SERVER
from wsproto.connection import Connection as WebSocket
from wsproto.events import BytesMessage, CloseConnection, Event, Ping, Pong, TextMessage
from wsproto.utilities import ProtocolError

from fireyard.gateway.credentials.masking import Mask, MaskedStream
from fireyard.gateway.http.messages import (
    BodyEnd,
    GuestLeg,
    HttpError,
    HttpRequest,
    HttpResponse,
    Leg,
)
from fireyard.gateway.http.ranges import Ranges, Selection
from fireyard.gateway.quotas.rate_limiter import FRAME_BYTES
from fireyard.gateway.transport.connection import SMALL_PIECE_BYTES, Connection
from fireyard.gateway.transport.resources import SandboxResources
from fireyard.model import limits
from fireyard.serving.headers import Headers, values_of, without

_ANY_ZLIB_FORMAT = 32 + zlib.MAX_WBITS
_INFLATER_BYTES = 44 * limits.KIB
_RANGE_BYTES = 768
_FRAMES_PER_TURN = 16
# A range's margin allows for a value that is first sent during the download.
_LEAST_MARGIN_BYTES = 4 * limits.KIB
# A stream that pauses for this long has finished a message, and its reader must not wait for more.
_PAUSE_SECONDS = 0.25


async def copy_body(source: Leg, destination: Leg) -> None:
    """Relay a body and its trailers unchanged."""
    while not isinstance(part := await source.receive(), BodyEnd):
        destination.send(part)
        del part
        await destination.drain()
    await destination.end(part)


class MaskedReply:
    """The reply to one request, on its way to the guest. Use it as a context manager."""

    def __init__(self, request: HttpRequest, mask: Mask, resources: SandboxResources) -> None:
        self.mask = mask
        self._resources = resources
        self._ranges = Ranges(request, max(mask.index.longest, _LEAST_MARGIN_BYTES))
        self._selection: Selection | None = None
        self._inflater: _Inflater | None = None
        self._has_length = True
        self._claim = resources.memory.claim(self._ranges.count * _RANGE_BYTES)

    def prepare(self, request: HttpRequest) -> HttpRequest:
        """Return the request that makes the host reply in a form that can be masked."""
        return self._ranges.widen(request)

    async def head(self, response: HttpResponse) -> HttpResponse:
        """Return the masked status line and headers to send to the guest.

        Raises `HttpError` if the body is in a form that could hide a credential.
        """
        is_compressed = _is_compressed(response)
        await self.mask.refresh()
        self._has_length = bool(values_of(response.headers, b"content-length"))
        headers = await _masked(response.headers, self.mask)
        masked = replace(response, headers=headers, reason=await self.mask.redact(response.reason))
        masked, self._selection = self._ranges.narrow(masked)
        if is_compressed:
            self._claim.resize(self._claim.size + _INFLATER_BYTES)
            self._inflater = _Inflater()
            headers = without(masked.headers, {b"content-encoding", b"content-length"})
            masked = replace(masked, headers=headers)
        return masked

    async def copy_body(self, source: Leg, guest: GuestLeg) -> None:
        """Relay the body and its trailers, decompressed and masked."""
        with MaskedStream(self.mask) as stream:
            while not isinstance(part := await self._receive(source, stream, guest), BodyEnd):
                await self.mask.refresh(len(part))
                if self._inflater:
                    with self._resources.memory.claim(
                        2 * len(part) + SMALL_PIECE_BYTES, is_data=True
                    ):
                        await self._send_inflated(self._inflater.feed(part), stream, guest)
                else:
                    guest.send(self._selected(await stream.feed(part)))
                del part
                await guest.drain()
            rest = stream.finish()
        guest.send(self._selection.finish(rest) if self._selection else rest)
        if part.trailers:
            await self.mask.refresh()
        await guest.end(BodyEnd(await _masked(part.trailers, self.mask)))

    async def _receive(self, source: Leg, stream: MaskedStream, guest: GuestLeg) -> bytes | BodyEnd:
        if stream.is_holding and not (self._has_length or self._selection):
            try:
                async with asyncio.timeout(_PAUSE_SECONDS):
                    return await source.receive()
            except TimeoutError:
                guest.send(await stream.pause())
        return await source.receive()

    async def _send_inflated(
        self, pieces: Iterator[bytes], stream: MaskedStream, guest: GuestLeg
    ) -> None:
        for piece in pieces:
            guest.send(await stream.feed(piece))
            await self._resources.rate_limiter.spend(FRAME_BYTES)
            await guest.drain()

    def _selected(self, data: bytes) -> bytes:
        if not self._selection:
            return data
        if self.mask.index.longest - 1 > self._ranges.margin:
            raise HttpError("a credential was first used that is longer than the range's margin")
        selected = self._selection.take(data)
        self._resources.rate_limiter.charge(max(0, len(data) - len(selected)))
        return selected

    def __enter__(self) -> "MaskedReply":
        return self

    def __exit__(self, *_: object) -> None:
        self._claim.release()


async def copy_masked_messages(
    unread: list[bytes], source: Connection, guest: Connection, mask: Mask
) -> None:
    """Relay a host's WebSocket messages to the guest, masked.

    Frames are parsed and rewritten, because a value may span several frames. `unread` has the bytes
    that have already arrived, and is emptied.
    """
    reader, writer = WebSocket(CLIENT), WebSocket(SERVER)
    text = codecs.getincrementaldecoder("utf-8")(errors="replace")

    async def redact(event: Event) -> Event:
        match event:
            case TextMessage() | BytesMessage():
                raw = event.data.encode() if isinstance(event.data, str) else bytes(event.data)
                data = await stream.feed(raw) + (stream.finish() if event.message_finished else b"")
                if isinstance(event, BytesMessage):
                    return BytesMessage(data, message_finished=event.message_finished)
                return TextMessage(text.decode(data), message_finished=event.message_finished)
            case Ping() | Pong():
                return replace(event, payload=await mask.redact(bytes(event.payload)))
            case CloseConnection():
                reason = await mask.redact((event.reason or "").encode())
                return replace(event, reason=reason.decode())
        return event

    async def relay_piece() -> bool:
        data = unread.pop() if unread else await source.read(may_be_large=False)
        await mask.refresh(len(data))
        with mask.memory.claim(2 * len(data), is_data=True):
            reader.receive_data(data)
            for number, event in enumerate(reader.events(), 1):
                guest.write(writer.send(await redact(event)))
                if number % _FRAMES_PER_TURN == 0:
                    await guest.rate_limiter.throttle()
        return bool(data)

    with MaskedStream(mask) as stream:
        try:
            while await relay_piece():
                await guest.drain()
        except ProtocolError:
            raise HttpError("the host violated the WebSocket protocol") from None
    await guest.finish_writing()


async def _masked(headers: Headers, mask: Mask) -> Headers:
    """Mask all the headers in one pass, which is safe as no header or value has a line break."""
    if not headers:
        return []
    lines = (await mask.redact(b"\n".join(part for pair in headers for part in pair))).split(b"\n")
    if len(lines) != 2 * len(headers):
        raise HttpError("the host sent a header with a line break")
    return list(zip(lines[::2], lines[1::2], strict=True))


def _is_compressed(response: HttpResponse) -> bool:
    codings = [c for c in values_of(response.headers, b"content-encoding") if c != b"identity"]
    has_compressed_messages = set(values_of(response.headers, b"grpc-encoding")) - {b"identity"}
    if has_compressed_messages or codings not in ([], [b"gzip"], [b"x-gzip"], [b"deflate"]):
        raise HttpError("the reply is compressed in a way that could hide a credential")
    return bool(codings)


class _Inflater:
    """Decompresses gzip or deflate in small pieces, so that a zip bomb holds no memory."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_ANY_ZLIB_FORMAT)

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or len(piece) == SMALL_PIECE_BYTES:
            if self._member.eof:
                self._member = zlib.decompressobj(_ANY_ZLIB_FORMAT)
            try:
                piece = self._member.decompress(data, SMALL_PIECE_BYTES)
            except zlib.error:
                raise HttpError("the reply cannot be decompressed") from None
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            yield piece
