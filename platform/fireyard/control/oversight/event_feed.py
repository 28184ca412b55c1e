"""Following the event feed. All of a replica's followers share one poll of the database."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

from fireyard.model import limits
from fireyard.model.errors import (
    Code,
    ConflictError,
    InvalidRequestError,
    RateLimitError,
    UnavailableError,
)
from fireyard.model.records import FeedEvent
from fireyard.store.database import Database
from fireyard.store.oversight import event_feed
from fireyard.store.oversight.event_feed import Audience

_POLL_SECONDS = 0.25
_PAGE_EVENTS = 100


class EventFeed:
    """Reads the feed on behalf of this replica's event streams."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._streams: Counter[str] = Counter()
        self._head = 0
        self._has_moved = asyncio.Condition()

    async def poll_forever(self) -> None:
        """Publish new events and wake the streams, while there are any streams."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self._streams:
                with suppress(UnavailableError):
                    await self.publish()

    async def publish(self) -> int:
        """Publish a batch of events, and return the feed's last position."""
        head = await event_feed.publish(self._database)
        async with self._has_moved:
            self._head = head
            self._has_moved.notify_all()
        return head

    @contextmanager
    def counting_stream(self, organisation_id: str) -> Iterator[None]:
        """Count a stream for the block, or raise if the organisation has too many."""
        if self._streams[organisation_id] >= limits.EVENT_STREAMS:
            detail = (
                f"The organisation has {limits.EVENT_STREAMS} event streams open, the limit. "
                "Close a stream first."
            )
            raise RateLimitError(Code.TOO_MANY_STREAMS, detail)
        self._streams[organisation_id] += 1
        try:
            yield
        finally:
            self._streams -= Counter([organisation_id])

    async def find_start(self, cursor: int | None, since: datetime | None) -> int:
        """Return the position after which a stream starts. The default is the present."""
        head = await self.publish()
        bounds = await event_feed.read_bounds(self._database)
        if cursor is None:
            return max(int(since.timestamp() * 1e6), bounds.purged_through) if since else head
        if cursor > max(bounds.head, bounds.now):
            detail = "cursor: this platform has given out no such cursor."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "cursor")
        _require_kept(cursor, bounds.purged_through)
        return cursor

    async def read(self, audience: Audience, after: int, through: int) -> AsyncIterator[FeedEvent]:
        """Yield the events between two positions. Raise if any of those events has been purged."""
        while after < through:
            page = await event_feed.list_between(
                self._database, audience, after, through, _PAGE_EVENTS
            )
            _require_kept(after, (await event_feed.read_bounds(self._database)).purged_through)
            for event in page:
                yield event
            after = int(page[-1].cursor) if len(page) == _PAGE_EVENTS else through

    async def wait_past(self, position: int, seconds: float) -> int:
        """Wait up to `seconds` for the feed to pass a position, and return the later position."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._has_moved:
                await self._has_moved.wait_for(lambda: self._head > position)
        return max(position, self._head)


def _require_kept(cursor: int, purged_through: int) -> None:
    if cursor < purged_through:
        detail = (
            "Events after this cursor are past their retention period, and have been deleted. "
            "List the sandboxes to get their current state, and start a stream with no cursor."
        )
        raise ConflictError(Code.CURSOR_EXPIRED, detail, "cursor")
