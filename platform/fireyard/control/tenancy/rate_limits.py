"""Organisations' limits on requests a second, across all replicas of control."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from fireyard.control.runtime.clock import Clock
from fireyard.model.errors import Code, RateLimitError
from fireyard.store.database import Database
from fireyard.store.tenancy import request_buckets

_BATCHES_PER_SECOND = 20
_TOKEN_SECONDS = 1


@dataclass
class _Batch:
    per_second: int = 0
    tokens: int = 0
    expires_at: float = 0
    empty_until: float = 0
    refilling: asyncio.Lock = field(default_factory=asyncio.Lock)


class RateLimiter:
    """Takes tokens from each organisation's bucket in the database, in small batches.

    A replica also remembers when an empty bucket will refill, so that most requests, and nearly
    all rejections, need no query.
    """

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._batches: defaultdict[str, _Batch] = defaultdict(_Batch)

    async def admit(self, organisation_id: str, per_second: int | None) -> None:
        """Count one request, or raise RateLimitError."""
        if per_second is None:
            return
        batch = self._batches[organisation_id]
        async with batch.refilling:
            now = self._clock.monotonic()
            if batch.per_second != per_second:
                batch.per_second, batch.tokens, batch.empty_until = per_second, 0, 0
            if not (batch.tokens and now < batch.expires_at):
                if now >= batch.empty_until:
                    await self._refill(organisation_id, batch)
                if not (batch.tokens and now < batch.expires_at):
                    detail = f"The organisation's limit is {per_second} requests a second."
                    wait = batch.empty_until - now
                    raise RateLimitError(Code.RATE_LIMITED, detail, retry_after=wait)
            batch.tokens -= 1

    async def _refill(self, organisation_id: str, batch: _Batch) -> None:
        count = max(1, batch.per_second // _BATCHES_PER_SECOND)
        wait = await request_buckets.take(self._database, organisation_id, count / batch.per_second)
        now = self._clock.monotonic()
        batch.tokens = 0 if wait else count
        batch.expires_at, batch.empty_until = now + _TOKEN_SECONDS, now + wait
