"""The controllers' clock. Tests replace it with a clock that they can advance.

Deadlines in the database are compared with PostgreSQL's `now()`, so that all replicas agree.
"""

import asyncio
import time
from datetime import UTC, datetime


class Clock:
    """Real time."""

    def now(self) -> datetime:
        """Return the current time in UTC."""
        return datetime.now(UTC)

    def monotonic(self) -> float:
        """Return seconds on a clock that never goes backwards."""
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        """Wait for `seconds`."""
        await asyncio.sleep(seconds)
