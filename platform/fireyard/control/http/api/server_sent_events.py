"""Server-sent events."""

from collections.abc import AsyncIterator
from typing import Any

from pydantic import BaseModel
from sse_starlette import EventSourceResponse, ServerSentEvent

from fireyard.control.runtime.metrics import count_broken_stream
from fireyard.model.errors import FireyardError

EVENT_STREAM = "text/event-stream"
_ONE_EVENT = {
    "type": "object",
    "properties": {
        "event": {"type": "string"},
        "id": {"type": "string"},
        "data": {"type": "string", "contentMediaType": "application/json"},
    },
}
DOCUMENTED_EVENTS: dict[str, Any] = {"content": {EVENT_STREAM: {"schema": _ONE_EVENT}}}


def event(name: str, body: BaseModel, offset: int | None = None) -> bytes:
    """Encode one event. `ServerSentEvent` is slower, as it searches the JSON for line breaks."""
    head = f"event: {name}" if offset is None else f"id: {offset}\nevent: {name}"
    return b"%b\ndata: %b\n\n" % (head.encode(), body.model_dump_json().encode())


def event_response(heartbeat_seconds: float, events: AsyncIterator[bytes]) -> EventSourceResponse:
    """Stream `events`, with heartbeats. A failure ends the stream with an `error` event."""

    async def ending_in_errors() -> AsyncIterator[bytes]:
        try:
            async for item in events:
                yield item
        except FireyardError as error:
            count_broken_stream(error.status)
            yield event("error", error.to_problem())

    return EventSourceResponse(
        ending_in_errors(),
        ping=heartbeat_seconds,
        ping_message_factory=lambda: ServerSentEvent(comment="heartbeat", sep="\n"),
    )
