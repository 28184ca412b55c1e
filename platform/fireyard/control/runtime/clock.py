"""The controllers' clock, which tests replace with one that they can advance.

Deadlines in the database are compared with PostgreSQL's `now()`, so that all replicas agree.
"""

import asyncio
import time
from datetime import UTC, datetime


class Clock:
    def now(self) -> datetime:
        return datetime.now(UTC)

    def monotonic(self) -> float:
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
