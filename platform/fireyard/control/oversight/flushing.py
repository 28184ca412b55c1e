"""Writing a replica's in-memory counts to the database, every second and at shutdown."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from fireyard.control.runtime.background import Background
from fireyard.control.runtime.clock import Clock
from fireyard.model.errors import UnavailableError

_INTERVAL_SECONDS = 1
_SHUTDOWN_SECONDS = 2


@asynccontextmanager
async def flushing(
    background: Background, clock: Clock, *flushes: Callable[[], Awaitable[None]]
) -> AsyncIterator[None]:
    """Call each of `flushes` regularly during the block, and once more when the block ends."""

    async def flush_all() -> None:
        for flush in flushes:
            with suppress(UnavailableError):
                await flush()

    async def flush_forever() -> None:
        while True:
            await clock.sleep(_INTERVAL_SECONDS)
            await flush_all()

    background.start(flush_forever())
    try:
        yield
    finally:
        with suppress(TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_SECONDS):
                await flush_all()
