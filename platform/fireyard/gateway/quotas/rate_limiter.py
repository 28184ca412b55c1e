"""The rate limit on one sandbox's use of its gateway process."""

import asyncio
import time
from collections.abc import Callable

from fireyard.model import limits

# Work that moves few bytes is charged as if it moved these, so that one rate bounds CPU time too.
CONNECTION_BYTES = 256 * limits.KIB
REQUEST_BYTES = 32 * limits.KIB
FRAME_BYTES = 2 * limits.KIB

_BURST_SECONDS = 0.25
_SHARE_OF_A_CPU = 0.1
# After this much work without a wait, other sandboxes get a turn.
_TURN_BYTES = 256 * limits.KIB


class TrafficRateLimiter:
    """Limits one sandbox's bytes per second, and allows a short burst."""

    def __init__(self, bytes_per_second: float, clock: Callable[[], float] = time.monotonic):
        self._rate = bytes_per_second
        self._clock = clock
        self._paid_until = 0.0
        self._turn_bytes = 0

    def charge(self, size: int) -> float:
        """Count `size` bytes, and return the seconds to wait before doing more work."""
        now = self._clock()
        self._turn_bytes += size
        self._paid_until = max(self._paid_until, now) + size / self._rate
        return max(0, self._paid_until - now - _BURST_SECONDS)

    async def spend_time(self, seconds: float) -> None:
        """Charge for CPU time that has already been used, and wait if over the limit."""
        await self.spend(round(seconds / _SHARE_OF_A_CPU * self._rate))
        await asyncio.sleep(0)

    async def spend(self, size: int) -> None:
        """Count `size` bytes, and wait if the sandbox is over its limit or has had its turn."""
        if (delay := self.charge(size)) or self._turn_bytes >= _TURN_BYTES:
            self._turn_bytes = 0
            await asyncio.sleep(delay)

    async def throttle(self) -> None:
        """Wait until earlier charges allow more work."""
        await self.spend(0)
