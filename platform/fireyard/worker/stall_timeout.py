"""A timeout for work that may take any time, as long as it makes progress."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_SAMPLES_PER_TIMEOUT = 10


@asynccontextmanager
async def stall_timeout(measure: Callable[[], float], seconds: float) -> AsyncIterator[None]:
    """Raise `TimeoutError` if `measure` reaches no new maximum for `seconds`."""

    async def extend(timeout: asyncio.Timeout) -> None:
        highest = -math.inf
        while True:
            await asyncio.sleep(seconds / _SAMPLES_PER_TIMEOUT)
            if (latest := measure()) > highest and not timeout.expired():
                highest = latest
                timeout.reschedule(asyncio.get_running_loop().time() + seconds)

    async with asyncio.timeout(seconds) as timeout:
        extending = asyncio.create_task(extend(timeout))
        try:
            yield
        finally:
            extending.cancel()
