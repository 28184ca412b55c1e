"""A gateway's copy of the fingerprints of the values that a project has sent to hosts.

The copy is a lease. Control waits `MASK_LEASE_SECONDS` between recording a new value and letting
the value be sent, so a copy that was asked for less than that long ago has every value that a host
can know. Gateways that do not relay from such a host never ask.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from fireyard.gateway.credentials.masking import FingerprintIndex
from fireyard.model.gateway import MASK_LEASE_SECONDS, SentValuesPage

# A full reload drops the values that control has forgotten.
_RELOAD_SECONDS = 300


class SentValues:
    """One project's copy, which its sandboxes in this process share."""

    def __init__(self) -> None:
        self._index = FingerprintIndex()
        self._cursor = 0
        self._asked_at = self._loaded_at = -math.inf
        self._turn = asyncio.Lock()

    @property
    def index_if_current(self) -> FingerprintIndex | None:
        """The index, or None if its lease has expired."""
        return self._index if time.monotonic() < self._asked_at + MASK_LEASE_SECONDS else None

    async def renew(self, ask: Callable[[int], Awaitable[SentValuesPage]]) -> FingerprintIndex:
        """Return an index with every value that was sent before this call."""
        oldest_usable = time.monotonic() - MASK_LEASE_SECONDS
        async with self._turn:
            if self._asked_at <= oldest_usable:
                await self._load(ask)
        return self._index

    async def _load(self, ask: Callable[[int], Awaitable[SentValuesPage]]) -> None:
        started = time.monotonic()
        is_reload = started - self._loaded_at > _RELOAD_SECONDS
        index, cursor = (FingerprintIndex(), 0) if is_reload else (self._index, self._cursor)
        while True:
            page = await ask(cursor)
            index.add(page.values)
            cursor = page.cursor
            if page.is_last:
                break
        self._index, self._cursor, self._asked_at = index, cursor, started
        if is_reload:
            self._loaded_at = started
