"""The retry loop for calls that wait out a short outage."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

Result = TypeVar("Result")

_BACKOFF_FACTOR = 1.5


async def retry(
    call: Callable[[], Awaitable[Result]],
    *,
    when: Callable[[Exception], bool],
    timeout: float,
    interval: float = 0.2,
    max_interval: float | None = None,
) -> Result:
    """Repeat `call` every `interval` seconds while it raises an error that `when` accepts.

    `timeout` counts from the first failure, so a slow call still gets its retries. After the
    timeout, the latest error is raised. Pass `math.inf` to retry until cancelled.

    With `max_interval`, the interval grows by half after each failure, up to that many seconds.
    """
    deadline = None
    while True:
        try:
            return await call()
        except Exception as error:
            deadline = deadline or time.monotonic() + timeout
            if not when(error) or time.monotonic() >= deadline:
                raise
        await asyncio.sleep(interval)
        if max_interval is not None:
            interval = min(interval * _BACKOFF_FACTOR, max_interval)
