"""The rate at which one sandbox may use its gateway process."""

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


class Allowance:
    def __init__(self, bytes_per_second: float, clock: Callable[[], float] = time.monotonic):
        self._rate = bytes_per_second
        self._clock = clock
        self._paid_until = 0.0
        self._turn_bytes = 0

    def charge(self, size: int) -> float:
        """Returns the seconds to wait before doing more."""
        now = self._clock()
        self._turn_bytes += size
        self._paid_until = max(self._paid_until, now) + size / self._rate
        return max(0, self._paid_until - now - _BURST_SECONDS)

    async def spend_time(self, seconds: float) -> None:
        """For work whose cost shows only once it is done."""
        await self.spend(round(seconds / _SHARE_OF_A_CPU * self._rate))
        await asyncio.sleep(0)

    async def spend(self, size: int) -> None:
        if (delay := self.charge(size)) or self._turn_bytes >= _TURN_BYTES:
            self._turn_bytes = 0
            await asyncio.sleep(delay)

    async def settle(self) -> None:
        """Wait until earlier charges allow more work."""
        await self.spend(0)
