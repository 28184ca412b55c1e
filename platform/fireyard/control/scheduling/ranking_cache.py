"""In a large fleet, reading and ranking every host would be most of a create's work.

So a ranking is used again for a moment. The database still refuses a host that is full.
"""

import time
from collections.abc import Callable

from fireyard.store.fleet.hosts import HostRow

_SMALL_FLEET = 32
_SECONDS = 2


class RankingCache:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._by_shape: dict[str, tuple[float, list[HostRow]]] = {}
        self._renewing: set[str] = set()

    def best(self, shape: str) -> HostRow | None:
        """Once it is half worn out, one caller is sent to rank afresh while the others carry on."""
        renew_at, ranked = self._by_shape.get(shape, (0, []))
        if not ranked or (now := self._clock()) > renew_at + _SECONDS / 2:
            return None
        if now > renew_at and shape not in self._renewing:
            self._renewing.add(shape)
            return None
        return ranked[0]

    def remember(self, shape: str, ranked: list[HostRow], fleet_size: int) -> None:
        now = self._clock()
        self._by_shape = {s: kept for s, kept in self._by_shape.items() if kept[0] + _SECONDS > now}
        self._renewing &= self._by_shape.keys() - {shape}
        if fleet_size > _SMALL_FLEET:
            self._by_shape[shape] = now + _SECONDS / 2, ranked

    def strike(self, shape: str, host: HostRow) -> None:
        """It has refused."""
        if shape in self._by_shape:
            renew_at, ranked = self._by_shape[shape]
            self._by_shape[shape] = renew_at, [other for other in ranked if other.name != host.name]
