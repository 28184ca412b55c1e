"""Slowing heartbeats in a large fleet, so that they leave control time to serve users."""

import time
from collections import OrderedDict
from collections.abc import Callable

_HEARTBEATS_PER_SECOND = 50
_HEARTBEATS_PER_SILENCE = 3
"""A host that loses one heartbeat must still be heard before it counts as silent."""


class HeartbeatInterval:
    """Chooses the interval from the number of hosts that this replica has recently heard."""

    def __init__(self, silence_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._silence_seconds = silence_seconds
        self._clock = clock
        self._heard_at: OrderedDict[str, float] = OrderedDict()

    def hear(self, host: str) -> float:
        """Note a heartbeat, and return the seconds that the host should wait before the next."""
        now = self._heard_at[host] = self._clock()
        self._heard_at.move_to_end(host)
        while now - next(iter(self._heard_at.values())) > self._silence_seconds:
            self._heard_at.popitem(last=False)
        return min(
            len(self._heard_at) / _HEARTBEATS_PER_SECOND,
            self._silence_seconds / _HEARTBEATS_PER_SILENCE,
        )
