"""Follows the feed of sandboxes' events, and resumes from its cursor after a lost connection."""

from collections.abc import AsyncGenerator, Mapping

from fireyard.client.events import ACCEPT_EVENTS, read_events
from fireyard.client.transport import Backoff, Call, Transport
from fireyard.model.errors import UnavailableError
from fireyard.model.records import FeedEvent


async def follow_feed(
    transport: Transport, query: Mapping[str, object]
) -> AsyncGenerator[FeedEvent, None]:
    """Yield each event once, until the server says that the stream is complete."""
    backoff = Backoff(transport.retry_seconds)
    while True:
        has_connected = False
        try:
            call = Call("GET", "/v1/events", query, headers=ACCEPT_EVENTS)
            async with transport.open(call) as response:
                has_connected = True
                is_first = True
                async for sent in read_events(response):
                    if sent.id:
                        query = {**query, "cursor": sent.id, "since": None}
                    if sent.event == "end":
                        return
                    if sent.event == "sandbox":
                        yield FeedEvent.model_validate_json(sent.data)
                    if not is_first:  # Even a stream that fails at once sends its position.
                        backoff = Backoff(transport.retry_seconds)
                    is_first = False
            raise transport.lost("the event stream ended")
        except UnavailableError as error:
            if not has_connected:
                raise  # `open` has already retried until its own deadline.
            await backoff.wait_or_raise(error)
