"""Counting each API key's requests, so that a leaked key can be traced."""

from fireyard.control.runtime.clock import Clock
from fireyard.model.errors import UnavailableError
from fireyard.store.database import Database
from fireyard.store.oversight import key_requests
from fireyard.store.oversight.key_requests import Tally


class RequestLog:
    """Counts requests in memory, and writes the counts in batches, so that no request waits."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._tallies: dict[tuple[str, str, str], Tally] = {}
        self._unwritten: list[Tally] = []

    def count(self, key_id: str, sandbox_id: str | None, action: str, has_failed: bool) -> None:
        """Count one request."""
        subject, now = (key_id, sandbox_id or "", action), self._clock.now()
        tally = self._tallies.setdefault(subject, Tally(*subject, first_at=now, last_at=now))
        tally.requests += 1
        tally.failures += has_failed
        tally.last_at = now

    async def flush(self) -> None:
        """Write the counts. If the database is unavailable, the next flush writes them."""
        batch = [*self._unwritten, *self._tallies.values()]
        self._unwritten, self._tallies = [], {}
        try:
            await key_requests.add(self._database, batch)
        except UnavailableError:
            self._unwritten += batch
            raise
