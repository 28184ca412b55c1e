"""HTTP/2, as a server to guests and as a client of hosts.

A stream's flow-control window is reopened only as its data is passed on.
"""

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

from fireyard.gateway.http.messages import BodyEnd, HttpError, HttpRequest, HttpResponse, memory_for
from fireyard.gateway.quotas.rate_limiter import FRAME_BYTES
from fireyard.gateway.transport.connection import LARGE_PIECE_BYTES, SMALL_PIECE_BYTES, Connection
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
    """h2's state machine, with bounds on what a peer can make it keep.

    This class uses private parts of h2, so pyproject.toml has an upper bound on h2's version.
    """

    MAX_CLOSED_STREAMS = 256

    @property
    def memory_bytes(self) -> int:
        """An estimate of the memory that h2 holds for the connection."""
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
        """Free closed streams now. h2 would wait until it next counts the open streams."""
        self._open_streams(remainder=0)

    def _receive_settings_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        """Drop unknown settings, which h2 would store, and never enlarge the header table."""
        settings = {
            code: value for code, value in frame.settings.items() if code in _KNOWN_SETTINGS
        }
        table_size = settings.pop(SettingCodes.HEADER_TABLE_SIZE, _TABLE_BYTES)
        if table_size < self.encoder.header_table_size:
            settings[SettingCodes.HEADER_TABLE_SIZE] = 0
        frame.settings = settings
        return super()._receive_settings_frame(frame)

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        """Let open streams finish after a graceful GOAWAY, which h2 treats as the end."""
        if frame.error_code != ErrorCodes.NO_ERROR:
            return super()._receive_goaway_frame(frame)
        notice = events.ConnectionTerminated()
        notice.error_code, notice.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [notice]


class Http2Session:
    """The HTTP/2 state of one connection. It dispatches incoming frames to streams."""

    def __init__(self, connection: Connection, client_side: bool) -> None:
        self.connection = connection
        self.state = _State(H2Configuration(client_side))
        self.streams: dict[int, Http2Stream] = {}
        self.users: set[Http2Stream] = set()
        """The open streams, and the streams that have no number yet."""
        self._unacknowledged = 0
        self._is_ending = False
        self._claim = connection.claim()
        self._claim.resize(_CONNECTION_BYTES)
        self.state.initiate_connection()
        self._has_set_windows = False
        if client_side:
            self._set_windows()

    def _set_windows(self) -> None:
        self._has_set_windows = True
        self.state.update_settings(
            {SettingCodes.INITIAL_WINDOW_SIZE: _SMALLEST_WINDOW, SettingCodes.ENABLE_PUSH: 0}
        )
        self.state.increment_flow_control_window(_CONNECTION_WINDOW - _FIRST_WINDOW)

    @property
    def peer_knows_settings(self) -> bool:
        """Whether the peer has acknowledged the gateway's smaller initial window."""
        return self.state.local_settings.initial_window_size == _SMALLEST_WINDOW

    @property
    def has_room(self) -> bool:
        """Whether another stream may be opened."""
        most = self.state.remote_settings.max_concurrent_streams
        return not self._is_ending and len(self.users) < most

    async def run(self) -> AsyncGenerator[tuple["Http2Stream", HttpRequest], None]:
        """Read until the connection ends, yielding each request that the peer makes."""
        unparsed = self.connection.claim(is_data=True)
        try:
            self.flush()
            while data := await self.connection.read():
                unparsed.resize(len(data))
                for start in range(0, len(data), _SLICE_BYTES):
                    opened = deque(await self._parse(data[start : start + _SLICE_BYTES]))
                    while opened:
                        yield opened.popleft()
                del data
                unparsed.resize(0)
                self.flush()
                if self.connection.is_backed_up:
                    await self.connection.drain()
        finally:
            self.retire()

    def retire(self) -> None:
        """Abandon every stream, and allow no new stream."""
        self._is_ending = True
        for stream in list(self.users):
            stream.abandon()
            if not (stream.has_task or self.state.config.client_side):
                stream.close()

    def flush(self) -> None:
        """Write the frames that h2 has queued."""
        if data := self.state.data_to_send():
            self.connection.write(data)

    def flush_if_open(self) -> None:
        """Write the queued frames, unless the connection has failed."""
        with suppress(OSError):  # The task that reads the connection meets the same error.
            self.flush()

    async def _parse(self, data: bytes) -> list[tuple["Http2Stream", HttpRequest]]:
        started = time.thread_time()
        with translating_errors():
            new_events = self.state.receive_data(data)
        self._claim.resize(self.state.memory_bytes)
        opened, count = list(filter(None, map(self._dispatch, new_events))), len(new_events)
        del new_events
        if (spent := time.thread_time() - started) > _USUAL_SLICE_SECONDS:
            await self.connection.rate_limiter.spend_time(spent)
        if count:
            await self.connection.rate_limiter.spend(count * FRAME_BYTES)
        return opened

    def _dispatch(self, event: events.Event) -> tuple["Http2Stream", HttpRequest] | None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        match event:
            case events.RequestReceived():
                stream = self.streams[event.stream_id] = Http2Stream(self, event.stream_id)
                stream.claim_head(list(event.headers))
                if not self._has_set_windows:
                    # httpx sends its first body before it reads any settings, and fails if the
                    # window then shrinks below zero. So the first stream keeps the default window.
                    stream.resize_window(_FIRST_WINDOW)
                    self._set_windows()
                return stream, _read_request(list(event.headers), not event.stream_ended)
            case events.DataReceived():
                # Only streams are held back, so that a slow stream never blocks another.
                self._unacknowledged += event.flow_controlled_length
                if self._unacknowledged >= _CONNECTION_WINDOW // 4:
                    with suppress(H2Error):  # The connection is over.
                        self.state.increment_flow_control_window(self._unacknowledged)
                    self._unacknowledged = 0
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
            stream.handle_event(event)
        return None


class Http2Stream:
    """One request and its response. It implements both `GuestLeg` and `UpstreamLeg`."""

    def __init__(self, session: Http2Session, number: int = 0) -> None:
        self._memory = session.connection.memory
        self._claim = self._memory.claim(_STREAM_BYTES)
        self._data_claim = self._memory.claim(is_data=True)
        self._session = session
        self._state = session.state
        self._number = number
        self._window = _SMALLEST_WINDOW
        self._unacknowledged = 0
        session.users.add(self)
        self._heads: list[Headers] = []
        self._data = bytearray()
        self._unsent = b""
        self._trailers: Headers = []
        self._has_received_all = self._has_sent_all = False
        self._changed = asyncio.Event()
        self._is_abandoned = False
        self._task: asyncio.Task[None] | None = None

    @property
    def has_task(self) -> bool:
        """Whether a task is serving the stream."""
        return self._task is not None

    def claim_head(self, head: Headers) -> Headers:
        """Count a head against the sandbox's memory until the stream closes."""
        self._claim.resize(self._claim.size + memory_for(head))
        return head

    def handle_event(self, event: events.Event) -> None:
        """Apply one of h2's events, and wake the task that waits on the stream."""
        match event:
            case events.ResponseReceived() | events.InformationalResponseReceived():
                self._heads.append(self.claim_head(list(event.headers)))
                del self._heads[:-_WAITING_HEADS]
            case events.DataReceived():
                self._data += event.data
                self._unacknowledged += event.flow_controlled_length
                if not self._session.peer_knows_settings:
                    # The peer still counts from the default window. h2 rejects even an empty frame
                    # if the smaller window then leaves the stream in debt.
                    self.resize_window(self._window + event.flow_controlled_length)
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
        self._changed.set()

    def tie_to(self, task: asyncio.Task[None]) -> None:
        """Close the stream when the task ends, and cancel the task if the stream is reset."""
        self._task = task
        task.add_done_callback(lambda _: self.close())
        if self._is_abandoned:
            task.cancel()

    def abandon(self) -> None:
        """Fail every wait on the stream, and cancel the stream's task."""
        self._is_abandoned = True
        self._changed.set()
        if self._task:
            self._task.cancel()

    async def begin(self, request: HttpRequest) -> None:
        """Take the next stream number, and send a request's head."""
        with translating_errors():
            self._number = self._state.get_next_available_stream_id()
        self._session.streams[self._number] = self
        head = [(b":method", request.method), (b":scheme", b"https")]
        head += [(b":authority", request.authority), (b":path", request.target)]
        self._send_head([*head, *request.headers, (b"te", b"trailers")], not request.has_body)

    async def response(self) -> HttpResponse:
        """Return the next response's head, without hop-by-hop headers."""
        while not self._heads:
            await self._await_change()
        head = self._heads.pop(0)
        status = dict(head)[b":status"]
        if not (status.isdigit() and len(status) == 3 and status != b"101"):
            raise HttpError("the host sent an invalid status")
        is_whole = self._has_received_all and not (self._heads or self._data or self._trailers)
        return HttpResponse(int(status), end_to_end(head), is_whole=is_whole)

    async def respond(self, response: HttpResponse) -> None:
        """Send a response's head, and end the stream if no body follows."""
        head = [(b":status", b"%d" % response.status), *response.headers]
        self._send_head(head, is_last=response.is_whole)

    async def receive(self) -> bytes | BodyEnd:
        """Return the next piece of the body or its end, and reopen the peer's window."""
        while not (self._data or self._has_received_all):
            await self._await_change()
        if not self._data:
            return BodyEnd(self._trailers)
        most = LARGE_PIECE_BYTES if self._memory.has_spare else SMALL_PIECE_BYTES
        data = bytes(self._data[:most])
        del self._data[:most]
        self._return_window()
        return data

    def send(self, part: bytes) -> None:
        """Queue a piece of the body, and send as much as the peer's windows allow."""
        if self._is_abandoned:
            raise HttpError("the stream was reset")
        self._unsent += part
        self.send_queued()
        self._session.flush()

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
        self._changed.set()

    async def drain(self) -> None:
        """Wait until all the queued data has been sent."""
        while self._unsent:
            await self._await_change()
        await self._session.connection.drain()

    async def end(self, end: BodyEnd) -> None:
        """Send the queued data and any trailers, and end the stream."""
        while self._unsent:
            await self._await_change()
        if end.trailers:
            self._send_head(end.trailers, is_last=True)
        elif not self._has_sent_all:
            with translating_errors():
                self._state.end_stream(self._number)
            self._has_sent_all = True
            self._session.flush()

    def close(self) -> None:
        """Free the stream's memory, and reset the stream if it is unfinished."""
        self._task, self._unsent = None, b""
        self._data.clear()
        self._claim.release()
        self._data_claim.release()
        self._session.users.discard(self)
        if self._session.streams.pop(self._number, None) is None:
            return
        if not (self._has_sent_all and self._has_received_all):
            is_answered = self._has_sent_all and not self._state.config.client_side
            with suppress(H2Error):  # The peer has reset it, or the connection is over.
                code = ErrorCodes.NO_ERROR if is_answered else ErrorCodes.CANCEL
                self._state.reset_stream(self._number, code)
        self._state.forget_closed_streams()
        self._session.flush_if_open()

    def _return_window(self) -> None:
        if self._unacknowledged >= self._window // 4 and not (self._data or self._has_received_all):
            if self._memory.has_spare:
                window = min(2 * self._window, _LARGEST_WINDOW)
            else:
                window = max(self._window - self._unacknowledged, _SMALLEST_WINDOW)
            self._window -= self._unacknowledged
            self._unacknowledged = 0
            self.resize_window(window)
            self._session.flush_if_open()
        self._update_data_claim()

    def resize_window(self, window: int) -> None:
        """Let the peer send this many bytes, unless it may already send more."""
        if window > self._window:
            with suppress(H2Error, KeyError):  # The stream is over.
                self._state.increment_flow_control_window(window - self._window, self._number)
            self._window = window

    def _update_data_claim(self) -> None:
        promised = 0 if self._has_received_all else self._window - _SMALLEST_WINDOW
        self._data_claim.resize(max(promised, self._data.__alloc__()) + len(self._unsent))

    async def _await_change(self) -> None:
        if self._is_abandoned:
            raise HttpError("the stream was reset")
        self._changed.clear()
        await self._changed.wait()

    def _send_head(self, head: Headers, is_last: bool) -> None:
        with translating_errors():
            self._state.send_headers(self._number, head, end_stream=is_last)
        self._has_sent_all = is_last
        self._session.flush()


@contextmanager
def translating_errors() -> Iterator[None]:
    """Turn h2's errors into an `HttpError` that quotes nothing from the peer."""
    try:
        yield
    except H2Error:
        # h2's own message quotes the header at fault, which may hold a credential.
        raise HttpError("the peer violated HTTP/2") from None


def _read_request(head: Headers, has_body: bool) -> HttpRequest:
    named = dict(head)
    return HttpRequest(
        method=named[b":method"],
        target=named.get(b":path", b""),
        authority=named.get(b":authority") or named.get(b"host", b""),
        headers=end_to_end(head),
        has_body=has_body,
        wants_trailers=b"trailers" in values_of(head, b"te"),
    )
