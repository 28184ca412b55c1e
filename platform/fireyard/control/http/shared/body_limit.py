"""Limits on the request bodies that the control plane reads into memory."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fireyard.control.runtime.admission import WORKERS, current_request
from fireyard.model import limits
from fireyard.model.errors import Code, RequestTimeoutError, TooLargeError
from fireyard.serving.problems import Render

Identify = Callable[[Request], Awaitable[None]]
"""Charges a request to its tenant by its headers, or raises AuthenticationError."""

# A body is in memory three times: raw, parsed, and encoded for the database or a worker.
_COPIES = 3
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class LimitBodies:
    """Middleware that limits a body's size and read time, and reads no unknown caller's body.

    FastAPI parses a JSON body before it runs the dependencies that authenticate the caller, so
    `identify` runs first. `streamed` matches the method and path of the requests that have their
    own limits. Those routes authenticate before they read.
    """

    def __init__(self, app: ASGIApp, streamed: str, identify: Identify, render: Render) -> None:
        self._app = app
        self._streamed = re.compile(streamed)
        self._identify = identify
        self._render = render

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Reject a declared size that is too large, and limit the body when a route reads it."""
        if scope["type"] != "http" or self._streamed.fullmatch(
            f"{scope['method']} {scope['path']}"
        ):
            return await self._app(scope, receive, send)
        declared = current_request().declared_bytes
        if declared == 0:
            return await self._app(scope, receive, send)
        if declared and declared > limits.BODY_BYTES:
            response = self._render(Request(scope), too_large().to_problem(), {})
            return await response(scope, receive, send)
        current_request().hold_body(_COPIES * (declared or limits.BODY_BYTES))
        has_read = False

        async def receive_whole() -> Message:
            nonlocal has_read
            if has_read:
                return await receive()
            has_read = True
            return await self._read(Request(scope), receive)

        return await self._app(scope, receive_whole, send)

    async def _read(self, http: Request, receive: Receive) -> Message:
        request = current_request()
        if is_for_fastapi := request.is_anonymous:
            await self._identify(http)
        message = await _read_whole(receive, http.app.state.services.settings.request_read_seconds)
        body = message.get("body", b"")
        request.hold_body(_COPIES * len(body))
        if is_for_fastapi and request.tenant != WORKERS:
            require_few_json_values(body)
        return message


def too_large() -> TooLargeError:
    """Return the error for a body that is over the size limit."""
    detail = f"body: the limit is {limits.BODY_BYTES} bytes. Send large data as a file."
    return TooLargeError(Code.BODY_TOO_LARGE, detail, "body")


def require_few_json_values(text: bytes | bytearray) -> None:
    """Reject JSON with too many values, which would take 25 times its size once parsed."""

    def has_too_many(punctuated: bytes | bytearray) -> bool:
        return sum(map(punctuated.count, b",[{")) > limits.JSON_VALUES

    # Strings cannot be found this way in UTF-16, which Python also reads as JSON.
    if has_too_many(text) and (
        b"\0" in text or has_too_many(_JSON_STRING.sub(b"", text, 2 * limits.JSON_VALUES))
    ):
        detail = f"body: the limit is {limits.JSON_VALUES} JSON values. Send large data as a file."
        raise TooLargeError(Code.BODY_TOO_LARGE, detail, "body")


async def _read_whole(receive: Receive, seconds: float) -> Message:
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > limits.BODY_BYTES:
                    raise too_large()
                if not message.get("more_body"):
                    return {"type": "http.request", "body": bytes(body)}
    except TimeoutError:
        detail = f"body: it did not arrive within {seconds:g} seconds. Send the request again."
        raise RequestTimeoutError(Code.REQUEST_TIMEOUT, detail, "body") from None
    return message
