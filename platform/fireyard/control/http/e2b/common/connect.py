"""The Connect RPC protocol with its JSON codec, which E2B's clients use to call envd."""

import asyncio
import json
import struct
import time
from collections.abc import AsyncIterator
from typing import Annotated, TypeVar

from fastapi import Header, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from fireyard.control.guest.streams import Stream
from fireyard.control.http.e2b.common.wire import Json, invalid, translating
from fireyard.control.http.shared.body_limit import require_few_json_values, too_large
from fireyard.control.runtime.metrics import count_broken_stream
from fireyard.model import limits
from fireyard.model.errors import Code, FireyardError, Problem

Message = TypeVar("Message", bound=BaseModel)

SERVICES = ("/process.Process/", "/filesystem.Filesystem/")
STREAM_TYPE = "application/connect+json"
TimeoutMs = Annotated[
    int | None, Header(alias="Connect-Timeout-Ms", ge=0, le=1000 * limits.TIMEOUT_SECONDS)
]

_PREFIX = struct.Struct(">BI")
_IS_LAST = 2
_GONE = (Code.SANDBOX_NOT_FOUND, Code.SANDBOX_DELETED, Code.SANDBOX_FAILED, Code.SANDBOX_ASLEEP)
_BY_STATUS = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "failed_precondition",
    413: "invalid_argument",
    429: "resource_exhausted",
    502: "unavailable",
    503: "unavailable",
    507: "resource_exhausted",
}
_BY_CODE = {
    Code.FILE_EXISTS.value: "already_exists",
    Code.NOT_FOUND.value: "unimplemented",
    Code.GUEST_ERROR.value: "internal",
}


def to_envd_problem(problem: Problem) -> Problem:
    """Give a problem the status and text that envd would. E2B's clients match on both."""
    if problem.code in _GONE:
        detail = f"A running sandbox was not found. {problem.detail}"
        return problem.model_copy(update={"status": 502, "detail": detail})
    if problem.code == Code.USER_NOT_FOUND:
        return problem.model_copy(update={"status": 401})
    return problem


def error_of(problem: Problem) -> Json:
    """Return a problem as a Connect error."""
    code = _BY_CODE.get(problem.code) or _BY_STATUS.get(problem.status, "internal")
    return {"code": code, "message": problem.detail}


def frame(message: Json, flags: int = 0) -> bytes:
    """Encode a message as one frame of a stream."""
    encoded = json.dumps(message, separators=(",", ":")).encode()
    return _PREFIX.pack(flags, len(encoded)) + encoded


def last_frame(error: Json | None = None) -> bytes:
    """Encode the frame that ends a stream, with an optional error."""
    return frame({"error": error} if error else {}, _IS_LAST)


async def read_messages(http: Request, kind: type[Message]) -> AsyncIterator[Message]:
    """Parse a streaming request's frames as they arrive."""
    unread = bytearray()
    async for part in http.stream():
        unread += part
        while len(unread) >= _PREFIX.size:
            flags, length = _PREFIX.unpack_from(unread)
            if flags or not http.headers.get("content-type", "").startswith(STREAM_TYPE):
                raise invalid("body", f"send uncompressed frames of {STREAM_TYPE}")
            if length > limits.BODY_BYTES:
                raise too_large()
            if len(unread) < (end := _PREFIX.size + length):
                break
            require_few_json_values(text := unread[_PREFIX.size : end])
            with translating():
                message = kind.model_validate_json(text)
            del unread[:end]
            yield message
    if unread:
        raise invalid("body", "the stream ends in the middle of a message")


async def read_message(http: Request, kind: type[Message]) -> Message:
    """Parse a streaming request that must hold exactly one message."""
    messages = read_messages(http, kind)
    if (message := await anext(messages, None)) is None or await anext(messages, None) is not None:
        raise invalid("body", "send exactly one message")
    return message


def stream_response(
    stream: Stream, messages: AsyncIterator[Json | None], keepalive: Json, timeout_ms: int | None
) -> StreamingResponse:
    """Stream `messages` as Connect frames.

    A None among the messages means that nothing happened, and sends `keepalive` when a keepalive is
    due. TimeoutError ends the stream with `deadline_exceeded`.
    """
    deadline = asyncio.get_running_loop().time() + timeout_ms / 1000 if timeout_ms else None

    async def frames() -> AsyncIterator[bytes]:
        sent_at = time.monotonic()
        try:
            while True:
                async with asyncio.timeout_at(deadline):
                    message = await anext(messages)
                if message or time.monotonic() - sent_at >= stream.wait_seconds:
                    yield frame(message or keepalive)
                    sent_at = time.monotonic()
        except StopAsyncIteration:
            yield last_frame()
        except TimeoutError:
            yield last_frame({"code": "deadline_exceeded", "message": "The request timed out"})
        except FireyardError as error:
            count_broken_stream(error.status)
            yield last_frame(error_of(to_envd_problem(error.to_problem())))

    return StreamingResponse(frames(), media_type=STREAM_TYPE)
