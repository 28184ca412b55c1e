"""The route that streams every sandbox's events."""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Self

from fastapi import APIRouter, Depends, Header, Query, Response
from pydantic import Field, model_validator

from fireyard.control.http.api.server_sent_events import DOCUMENTED_EVENTS, event, event_response
from fireyard.control.http.shared.dependencies import TheCaller, TheServices, require_operator
from fireyard.control.http.shared.queries import LAST_NUMBER, QueryString, require_past
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.control.wiring import Services
from fireyard.model.fields import Name, Time
from fireyard.model.records import FeedPosition
from fireyard.store.oversight.event_feed import Audience
from fireyard.store.tenancy.keys import Caller

router = APIRouter(prefix="/v1", tags=["operations"])

Cursor = Annotated[int, Field(ge=0, le=LAST_NUMBER)]


class EventQuery(QueryString):
    """Which events to send. With neither `cursor` nor `since`, the stream starts now."""

    cursor: Cursor | None = Field(None, description="Start after the event with this cursor.")
    since: Time | None = Field(None, description="Start at this time.")
    follow: bool = Field(True, description="If false, the stream ends once it has caught up.")
    sandbox: Name | None = Field(None, description="Send only this sandbox's events.")
    all: bool = Field(False, description="Send every organisation's events. Operators only.")

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.cursor is not None and self.since:
            raise ValueError("give `cursor` or `since`, but not both")
        return self


async def _counted_caller(services: TheServices, caller: TheCaller) -> AsyncIterator[Caller]:
    with services.event_feed.counting_stream(caller.organisation_id):
        yield caller


@router.get("/events", response_class=Response, responses={200: DOCUMENTED_EVENTS})
async def stream_events(
    services: TheServices,
    caller: Annotated[Caller, Depends(_counted_caller)],
    query: Annotated[EventQuery, Query()],
    last_event_id: Annotated[Cursor | None, Header(description="Overrides `cursor`.")] = None,
) -> Response:
    """Stream the lifecycle events of the sandboxes that the key can see, as server-sent events.

    Each `sandbox` event is a `FeedEvent`. A `position` event comes first, and again while there
    is nothing to send. Without `follow`, an `end` event comes last. To resume with no gap and no
    repeat, send the last event's id as `cursor`.
    """
    require_past(services.clock, query.since)
    audience = await _find_audience(services, caller, query)
    cursor = query.cursor if last_event_id is None else last_event_id
    start = await services.event_feed.find_start(cursor, query.since)
    events = _follow if query.follow else _catch_up
    heartbeat_seconds = services.settings.stream_heartbeat_seconds
    return event_response(heartbeat_seconds, events(services, caller, audience, start))


async def _find_audience(services: Services, caller: Caller, query: EventQuery) -> Audience:
    if query.sandbox:
        sandbox = await find_sandbox(
            services.database, caller, query.sandbox, or_deleted=True, as_operator=True
        )
        return Audience(sandbox.organisation_id, None, sandbox.id)
    if query.all:
        require_operator(caller)
        return Audience(None, None, None)
    return Audience(caller.organisation_id, None if caller.is_admin else caller.project_id, None)


async def _catch_up(
    services: Services, _: Caller, audience: Audience, position: int
) -> AsyncIterator[bytes]:
    yield _position("position", position)
    head = max(position, await services.event_feed.publish())
    async for found in services.event_feed.read(audience, position, head):
        yield event("sandbox", found, int(found.cursor))
    yield _position("end", head)


async def _follow(
    services: Services, caller: Caller, audience: Audience, position: int
) -> AsyncIterator[bytes]:
    feed, interval = services.event_feed, services.settings.stream_heartbeat_seconds
    while True:
        # This moves a quiet client's cursor forward, so that the cursor does not expire.
        yield _position("position", position)
        deadline = time.monotonic() + interval
        while (seconds := deadline - time.monotonic()) > 0:
            head = await feed.wait_past(position, seconds)
            async for found in feed.read(audience, position, head):
                yield event("sandbox", found, int(found.cursor))
            position = head
        await services.callers.require_still_valid(caller)


def _position(name: str, position: int) -> bytes:
    return event(name, FeedPosition(cursor=str(position)), position)
