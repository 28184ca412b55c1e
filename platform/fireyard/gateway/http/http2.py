"""HTTP/2, on either side. A stream gets its window back only as its data is passed on."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes

from fireyard.gateway.allowance import FRAME_BYTES
from fireyard.gateway.http.messages import End, HttpError, Request, Response, memory_for
from fireyard.gateway.wire import LARGE_PIECE_BYTES, SMALL_PIECE_BYTES, Wire
from fireyard.model import limits
from fireyard.serving.headers import Headers, end_to_end, values_of

# A stream's window grows while its data is passed on, if the sandbox has memory to spare.
_SMALLEST_WINDOW = SMALL_PIECE_BYTES
_LARGEST_WINDOW = 512 * limits.KIB
_CONNECTION_WINDOW = 2 * limits.MIB
_FIRST_WINDOW = 65_535
# A few bytes of compressed headers can unpack into a great deal of work.
_SLICE_BYTES = limits.KIB
_USUAL_SLICE_SECONDS = 0.002
_WAITING_HEADS = 8
_CONNECTION_BYTES = 16 * limits.KIB
_STREAM_BYTES = 8 * limits.KIB
_CLOSED_STREAM_BYTES = 128
_TABLE_ENTRY_BYTES = 200
_TABLE_BYTES = 4 * limits.KIB
_KNOWN_SETTINGS = frozenset(SettingCodes)


class _State(H2Connection):
    """h2's state machine, with bounds on what a peer can make it keep."""

    MAX_CLOSED_STREAMS = 256

    @property
    def memory_bytes(self) -> int:
        frames = self.incoming_buffer
        entries = sum(len(c.header_table.dynamic_entries) for c in (self.encoder, self.decoder))
        return (
            _CONNECTION_BYTES
            + 2 * len(frames._data)
            + sum(len(frame.data) + limits.KIB for frame in frames._headers_buffer)
            + len(self._closed_streams) * _CLOSED_STREAM_BYTES
            + entries * _TABLE_ENTRY_BYTES
        )

    def forget_closed_streams(self) -> None:
        """h2 does this only when it next counts the open streams."""
        self._open_streams(remainder=0)

    def _receive_settings_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        """h2 would store every unknown setting, and grow its header table as far as allowed."""
        settings = {
            code: value for code, value in frame.settings.items() if code in _KNOWN_SETTINGS
        }
        table_size = settings.pop(SettingCodes.HEADER_TABLE_SIZE, _TABLE_BYTES)
        if table_size < self.encoder.header_table_size:
            settings[SettingCodes.HEADER_TABLE_SIZE] = 0
        frame.settings = settings
        return super()._receive_settings_frame(frame)

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        """h2 takes any GOAWAY for the end, but a polite one lets open streams finish."""
        if frame.error_code != ErrorCodes.NO_ERROR:
            return super()._receive_goaway_frame(frame)
        notice = events.ConnectionTerminated()
        notice.error_code, notice.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [notice]


class Http2Connection:
    def __init__(self, wire: Wire, client_side: bool) -> None:
        self.wire = wire
        self.state = _State(H2Configuration(client_side))
        self.streams: dict[int, Http2Stream] = {}
        self.users: set[Http2Stream] = set()
        """The streams, and those that are about to begin."""
        self._owed = 0
        self._is_ending = False
        self._claim = wire.claim()
        self._claim.resize(_CONNECTION_BYTES)
        self.state.initiate_connection()
        self.state.update_settings(
            {SettingCodes.INITIAL_WINDOW_SIZE: _SMALLEST_WINDOW, SettingCodes.ENABLE_PUSH: 0}
        )
        self.state.increment_flow_control_window(_CONNECTION_WINDOW - _FIRST_WINDOW)

    @property
    def peer_knows_settings(self) -> bool:
        return self.state.local_settings.initial_window_size == _SMALLEST_WINDOW

    @property
    def has_room(self) -> bool:
        most = self.state.remote_settings.max_concurrent_streams
        return not self._is_ending and len(self.users) < most

    async def run(self) -> AsyncGenerator[tuple["Http2Stream", Request], None]:
        """Read until the connection ends, yielding each request that the peer makes."""
        unparsed = self.wire.claim(is_data=True)
        try:
            self.flush()
            while data := await self.wire.read():
                unparsed.resize(len(data))
                for start in range(0, len(data), _SLICE_BYTES):
                    opened = deque(await self._digest(data[start : start + _SLICE_BYTES]))
                    while opened:
                        yield opened.popleft()
                del data
                unparsed.resize(0)
                self.flush()
                if self.wire.is_backed_up:
                    await self.wire.drain()
        finally:
            self.retire()

    def retire(self) -> None:
        self._is_ending = True
        for stream in list(self.users):
            stream.abandon()
            if not (stream.has_task or self.state.config.client_side):
                stream.close()

    def flush(self) -> None:
        if data := self.state.data_to_send():
            self.wire.write(data)

    def flush_if_open(self) -> None:
        with suppress(OSError):  # The task that reads the connection meets the same error.
            self.flush()

    async def _digest(self, data: bytes) -> list[tuple["Http2Stream", Request]]:
        started = time.thread_time()
        with translating_errors():
            happened = self.state.receive_data(data)
        self._claim.resize(self.state.memory_bytes)
        opened, count = list(filter(None, map(self._note, happened))), len(happened)
        del happened
        if (spent := time.thread_time() - started) > _USUAL_SLICE_SECONDS:
            await self.wire.allowance.spend_time(spent)
        if count:
            await self.wire.allowance.spend(count * FRAME_BYTES)
        return opened

    def _note(self, event: events.Event) -> tuple["Http2Stream", Request] | None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        match event:
            case events.RequestReceived():
                stream = self.streams[event.stream_id] = Http2Stream(self, event.stream_id)
                stream.claim_head(list(event.headers))
                return stream, _read_request(list(event.headers), not event.stream_ended)
            case events.DataReceived():
                # Only streams are held back, so that a slow one never stops another.
                self._owed += event.flow_controlled_length
                if self._owed >= _CONNECTION_WINDOW // 4:
                    with suppress(H2Error):  # The connection is over.
                        self.state.increment_flow_control_window(self._owed)
                    self._owed = 0
            case events.ConnectionTerminated():
                self._is_ending = True
                for number, other in self.streams.items():
                    is_unseen = self.state.config.client_side and number > (
                        event.last_stream_id or 0
                    )
                    if event.error_code or is_unseen:
                        other.abandon()
            case events.WindowUpdated() | events.RemoteSettingsChanged() if not stream:
                for other in self.streams.values():
                    other.send_queued()
        if stream:
            stream.note(event)
        return None


class Http2Stream:
    def __init__(self, connection: Http2Connection, number: int = 0) -> None:
        self._memory = connection.wire.memory
        self._claim = self._memory.claim(_STREAM_BYTES)
        self._data_claim = self._memory.claim(is_data=True)
        self._connection = connection
        self._state = connection.state
        self._number = number
        self._window = _SMALLEST_WINDOW
        self._owed = 0
        connection.users.add(self)
        self._heads: list[Headers] = []
        self._data = bytearray()
        self._unsent = b""
        self._trailers: Headers = []
        self._has_received_all = self._has_sent_all = False
        self._has_news = asyncio.Event()
        self._is_abandoned = False
        self._task: asyncio.Task[None] | None = None

    @property
    def has_task(self) -> bool:
        return self._task is not None

    def claim_head(self, head: Headers) -> Headers:
        """Count a head against the sandbox's memory until the stream closes."""
        self._claim.resize(self._claim.size + memory_for(head))
        return head

    def note(self, event: events.Event) -> None:
        match event:
            case events.ResponseReceived() | events.InformationalResponseReceived():
                self._heads.append(self.claim_head(list(event.headers)))
                del self._heads[:-_WAITING_HEADS]
            case events.DataReceived():
                self._data += event.data
                self._owed += event.flow_controlled_length
                if not self._connection.peer_knows_settings:
                    # The peer still counts from the default window. h2 rejects even an empty frame
                    # if the smaller window then leaves the stream in debt.
                    self._resize_window(self._window + event.flow_controlled_length)
                self._return_window()  # It may have been all padding.
            case events.TrailersReceived():
                self._trailers = self.claim_head(list(event.headers))
            case events.StreamEnded():
                self._has_received_all = True
                self._update_data_claim()
            case events.StreamReset():
                self.abandon()
            case events.WindowUpdated():
                self.send_queued()
        self._has_news.set()

    def tie_to(self, task: asyncio.Task[None]) -> None:
        """When either ends, so does the other."""
        self._task = task
        task.add_done_callback(lambda _: self.close())
        if self._is_abandoned:
            task.cancel()

    def abandon(self) -> None:
        self._is_abandoned = True
        self._has_news.set()
        if self._task:
            self._task.cancel()

    async def begin(self, request: Request) -> None:
        with translating_errors():
            self._number = self._state.get_next_available_stream_id()
        self._connection.streams[self._number] = self
        head = [(b":method", request.method), (b":scheme", b"https")]
        head += [(b":authority", request.authority), (b":path", request.target)]
        self._send_head([*head, *request.headers, (b"te", b"trailers")], not request.has_body)

    async def response(self) -> Response:
        while not self._heads:
            await self._await_news()
        head = self._heads.pop(0)
        status = dict(head)[b":status"]
        if not (status.isdigit() and len(status) == 3 and status != b"101"):
            raise HttpError("it gave a senseless status")
        is_whole = self._has_received_all and not (self._heads or self._data or self._trailers)
        return Response(int(status), end_to_end(head), is_whole=is_whole)

    async def respond(self, response: Response) -> None:
        head = [(b":status", b"%d" % response.status), *response.headers]
        self._send_head(head, is_last=response.is_whole)

    async def receive(self) -> bytes | End:
        while not (self._data or self._has_received_all):
            await self._await_news()
        if not self._data:
            return End(self._trailers)
        most = LARGE_PIECE_BYTES if self._memory.has_spare else SMALL_PIECE_BYTES
        data = bytes(self._data[:most])
        del self._data[:most]
        self._return_window()
        return data

    def send(self, part: bytes) -> None:
        if self._is_abandoned:
            raise HttpError("the stream was reset")
        self._unsent += part
        self.send_queued()
        self._connection.flush()

    def send_queued(self) -> None:
        """Frame as much of the queued data as the peer's windows allow."""
        if not self._unsent or self._is_abandoned:
            return
        try:
            size = min(len(self._unsent), self._state.local_flow_control_window(self._number))
            frame_size = self._state.max_outbound_frame_size
            for start in range(0, size, frame_size):
                frame = self._unsent[start : min(size, start + frame_size)]
                self._state.send_data(self._number, frame)
        except H2Error:  # The stream is over.
            self.abandon()
            return
        self._unsent = self._unsent[max(0, size) :]
        self._update_data_claim()
        self._has_news.set()

    async def drain(self) -> None:
        while self._unsent:
            await self._await_news()
        await self._connection.wire.drain()

    async def end(self, end: End) -> None:
        while self._unsent:
            await self._await_news()
        if end.trailers:
            self._send_head(end.trailers, is_last=True)
        elif not self._has_sent_all:
            with translating_errors():
                self._state.end_stream(self._number)
            self._has_sent_all = True
            self._connection.flush()

    def close(self) -> None:
        self._task, self._unsent = None, b""
        self._data.clear()
        self._claim.release()
        self._data_claim.release()
        self._connection.users.discard(self)
        if self._connection.streams.pop(self._number, None) is None:
            return
        if not (self._has_sent_all and self._has_received_all):
            is_answered = self._has_sent_all and not self._state.config.client_side
            with suppress(H2Error):  # The peer has reset it, or the connection is over.
                code = ErrorCodes.NO_ERROR if is_answered else ErrorCodes.CANCEL
                self._state.reset_stream(self._number, code)
        self._state.forget_closed_streams()
        self._connection.flush_if_open()

    def _return_window(self) -> None:
        if self._owed >= self._window // 4 and not (self._data or self._has_received_all):
            if self._memory.has_spare:
                window = min(2 * self._window, _LARGEST_WINDOW)
            else:
                window = max(self._window - self._owed, _SMALLEST_WINDOW)
            self._window -= self._owed
            self._owed = 0
            self._resize_window(window)
            self._connection.flush_if_open()
        self._update_data_claim()

    def _resize_window(self, window: int) -> None:
        if window > self._window:
            with suppress(H2Error, KeyError):  # The stream is over.
                self._state.increment_flow_control_window(window - self._window, self._number)
            self._window = window

    def _update_data_claim(self) -> None:
        promised = 0 if self._has_received_all else self._window - _SMALLEST_WINDOW
        self._data_claim.resize(max(promised, self._data.__alloc__()) + len(self._unsent))

    async def _await_news(self) -> None:
        if self._is_abandoned:
            raise HttpError("the stream was reset")
        self._has_news.clear()
        await self._has_news.wait()

    def _send_head(self, head: Headers, is_last: bool) -> None:
        with translating_errors():
            self._state.send_headers(self._number, head, end_stream=is_last)
        self._has_sent_all = is_last
        self._connection.flush()


@contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except H2Error:
        # h2's own message quotes the header at fault, which may hold a credential.
        raise HttpError("it did not keep to HTTP/2") from None


def _read_request(head: Headers, has_body: bool) -> Request:
    named = dict(head)
    return Request(
        method=named[b":method"],
        target=named.get(b":path", b""),
        authority=named.get(b":authority") or named.get(b"host", b""),
        headers=end_to_end(head),
        has_body=has_body,
        wants_trailers=b"trailers" in values_of(head, b"te"),
    )
