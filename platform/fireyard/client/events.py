"""Reads server-sent events."""

from collections.abc import AsyncIterator

import httpx
from httpx_sse import EventSource, ServerSentEvent

from fireyard.model.errors import Problem, error_from_problem

ACCEPT_EVENTS = {"Accept": "text/event-stream"}


async def read_events(response: httpx.Response) -> AsyncIterator[ServerSentEvent]:
    """Yield each event of the response. Raise an `error` event as a `FireyardError`."""
    async for event in EventSource(response).aiter_sse():
        if event.event == "error":
            raise error_from_problem(Problem.model_validate_json(event.data))
        yield event
