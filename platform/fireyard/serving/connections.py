"""uvicorn's protocols, with the limits that a public server needs.

uvicorn limits neither the size of a request's headers nor the time that they take to arrive, and
it queues any number of pipelined requests.
"""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.wsproto_impl import WSProtocol
from wsproto import events

from fireyard.model import limits
from fireyard.model.errors import (
    PROBLEM_MEDIA_TYPE,
    Code,
    FireyardError,
    HeadersTooLargeError,
    RequestTimeoutError,
)
from fireyard.serving.budgets import ACCOUNT_EXTENSION, Account, Budgets

REQUEST_BYTES = 16 * limits.KIB
"""About what the task and objects of one open request take."""

_PIPELINED_REQUESTS = 16
_OBJECT_BYTES = 256
"""About what Python takes to hold one header or one WebSocket message, besides the content."""
_SMALL_MESSAGE_BYTES = 64 * limits.KIB


class _Accounted(asyncio.Protocol):
    """A mixin that keeps a connection's `Account`. List it before uvicorn's protocol class."""

    def __init__(self, budgets: Budgets, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._budgets = budgets

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._account = Account(self._budgets, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._account.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._account.pause_writing()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._account.resume_writing()


class HttpConnection(_Accounted, HttpToolsProtocol):
    """Limits what a client can make the server hold before and after a request is handled."""

    def __init__(self, budgets: Budgets, **arguments: Any) -> None:
        super().__init__(budgets, **arguments)
        self._timer: asyncio.TimerHandle | None = None
        self._is_idle = self._is_in_message = self._has_stopped_parsing = False
        self._head_bytes = self._bytes_since_progress = 0
        self._rejection: FireyardError | None = None

    def connection_made(self, transport: Any) -> None:
        """Start the deadline for the first request's headers."""
        super().connection_made(transport)
        self._wait_for_request()

    def connection_lost(self, exc: Exception | None) -> None:
        """Cancel the pending deadline."""
        super().connection_lost(exc)
        self._set_timer(None)

    def data_received(self, data: bytes) -> None:
        """Charge for the bytes and parse them. Reject a head that grows too large."""
        if self._has_stopped_parsing:
            return
        if self._is_idle:
            self._wait_for_request()
        is_discarded = self._is_in_message and self._has_answered_message
        is_pipelined = self._is_handling and (self.pipeline or self._has_read_request)
        if (self._account.is_anonymous and not is_discarded) or is_pipelined:
            self._account.hold(len(data))
        self._bytes_since_progress += len(data)
        if not self.transport.is_closing():
            super().data_received(data)
        # The parser buffers a header or a trailer until it is whole.
        if self._bytes_since_progress > limits.HTTP_HEAD_BYTES:
            self._reject(_head_too_large())

    def on_message_begin(self) -> None:
        """Give the application access to the connection's account."""
        super().on_message_begin()
        if self._is_idle:
            self._wait_for_request()
        self.scope["extensions"] = {ACCOUNT_EXTENSION: {"account": self._account}}
        self._is_in_message, self._head_bytes = True, 0

    def on_url(self, url: bytes) -> None:
        """Count the URL against the limit on a request's head."""
        self._count_head(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        """Count the header against the limits on a request's head."""
        self._count_head(len(name) + len(value))
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        """Start the request, unless too many requests are already pipelined."""
        if len(self.pipeline) >= _PIPELINED_REQUESTS:
            # HTTP lets a server close after any response. The client sends the rest again.
            self.cycle.keep_alive, self._has_stopped_parsing = False, True
            raise OverflowError("too many pipelined requests")
        self._bytes_since_progress = 0
        self._set_timer(None)
        super().on_headers_complete()
        self._account.hold(REQUEST_BYTES + _OBJECT_BYTES * len(self.headers))

    def on_body(self, body: bytes) -> None:
        """Count a piece of the body as progress."""
        self._bytes_since_progress = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        """Go idle if the response was sent before the request's body ended."""
        super().on_message_complete()
        self._is_in_message, self._bytes_since_progress = False, 0
        if self._has_answered_message:
            self._after_response()

    def on_response_complete(self) -> None:
        """Drop any unread body, unless a pipelined request has started."""
        super().on_response_complete()
        if not self._is_handling:
            self.cycle.body = bytearray()
            self._after_response()

    def resume_writing(self) -> None:
        """Go idle if the client has now read the last response."""
        super().resume_writing()
        if self.cycle and not self._is_handling:
            self._after_response()

    def handle_websocket_upgrade(self) -> None:
        """Close the account, because `WebSocketConnection` opens its own."""
        self.release()
        super().handle_websocket_upgrade()

    def release(self) -> None:
        """Stop timing the connection and charging for it, because another protocol takes over."""
        self._set_timer(None)
        self._account.close()

    @property
    def is_between_requests(self) -> bool:
        """Whether every request so far has been read, and every response has been sent."""
        is_busy = self._is_in_message or self._is_handling or self._has_stopped_parsing
        return not (is_busy or self.transport.get_write_buffer_size())

    def send_400_response(self, msg: str) -> None:
        """Report a parse error. uvicorn also calls this after a parser callback has raised."""
        if self._rejection:
            self._reject(self._rejection)
        elif not self._has_stopped_parsing:
            super().send_400_response(msg)

    @property
    def _is_handling(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _has_read_request(self) -> bool:
        return not self.cycle.more_body

    @property
    def _has_answered_message(self) -> bool:
        """Whether the latest request, whose body may still be arriving, has had its response."""
        return self.cycle is not None and self.cycle.scope is self.scope and not self._is_handling

    def _after_response(self) -> None:
        if self.flow.write_paused:
            # The same budget pays until the client has read the response.
            self._set_timer(self._account.abort, self.timeout_keep_alive)
        elif self._is_in_message:
            self._wait_for_request()
        else:
            self._is_idle = True
            self._account.move_to(self._budgets.idle, self._head_bytes)
            self._set_timer(self._account.abort, self.timeout_keep_alive)

    def _wait_for_request(self) -> None:
        """Give the client a deadline to finish its headers, or a body that nothing will read."""
        self._is_idle = False
        self._account.move_to(self._budgets.anonymous, self._head_bytes)
        self._set_timer(self._time_out, self._budgets.read_seconds)

    def _time_out(self) -> None:
        if not self._is_in_message or self._has_answered_message or self._has_stopped_parsing:
            return self._account.abort()
        seconds = self._budgets.read_seconds
        detail = f"The request's headers did not arrive within {seconds:g} seconds. Send it again."
        return self._reject(RequestTimeoutError(Code.REQUEST_TIMEOUT, detail))

    def _count_head(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > limits.HTTP_HEAD_BYTES or len(self.headers) >= limits.REQUEST_HEADERS:
            self._rejection = _head_too_large()
            raise self._rejection

    def _reject(self, error: FireyardError) -> None:
        """Answer without the application, and close after the client has had time to read."""
        if self._has_stopped_parsing or self.transport.is_closing():
            return
        self._has_stopped_parsing = True
        if self._is_handling:
            self._account.abort()
            return
        body = error.to_problem().model_dump_json(exclude_none=True).encode()
        head = (
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
            f"content-type: {PROBLEM_MEDIA_TYPE}\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        # Closing with input unread would reset the connection, and could lose the response.
        if self.transport.can_write_eof():  # TLS has no half-close.
            self.transport.write_eof()
        self._set_timer(self._account.abort, self._budgets.read_seconds)

    def _set_timer(self, action: Callable[[], None] | None, seconds: float = 0) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(seconds, action) if action else None


class WebSocketConnection(_Accounted, WSProtocol):
    """Charges a budget for the messages that a client has sent, or has yet to finish."""

    _unread_bytes = 0

    def handle_connect(self, event: events.Request) -> None:
        """Give the application access to the connection's account."""
        super().handle_connect(event)
        self.scope["extensions"][ACCOUNT_EXTENSION] = {"account": self._account}

    def data_received(self, data: bytes) -> None:
        """Charge for unread messages, and abort a large sender that is over budget."""
        if self.queue.empty():
            self._unread_bytes = self.buffer.length
        self._unread_bytes += len(data)
        super().data_received(data)
        account = self._account
        account.held_bytes = self._unread_bytes + _OBJECT_BYTES * self.queue.qsize()
        account.update()
        is_large = (
            account.held_bytes + self.transport.get_write_buffer_size() > _SMALL_MESSAGE_BYTES
        )
        if is_large and account.is_over_budget:
            account.abort()


def _head_too_large() -> HeadersTooLargeError:
    detail = (
        f"A request may have {limits.REQUEST_HEADERS} headers, and {limits.HTTP_HEAD_BYTES} bytes "
        "of URL and headers. Send large values in the body."
    )
    return HeadersTooLargeError(Code.HEADERS_TOO_LARGE, detail)
