"""A short-lived cache of host rankings.

In a large fleet, reading and ranking every host would be most of a create's work. A stale ranking
is safe, because the database rejects a sandbox for a host that is full.
"""

import time
from collections.abc import Callable, Mapping

from fireyard.control.scheduling.rank import start_round
from fireyard.store.fleet.hosts import HostRow

_SMALL_FLEET = 32
_LIFETIME_SECONDS = 2


class RankingCache:
    """The latest ranking of hosts for each pool key (a template or checkpoint, and a size)."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._rankings: dict[str, tuple[float, list[HostRow]]] = {}
        self._renewing: set[str] = set()

    def best(self, key: str, starting: Mapping[str, int]) -> HostRow | None:
        """Return the best cached host, or None if the caller must rank the hosts itself.

        Halfway through a ranking's lifetime, one caller gets None and so renews the ranking.
        """
        renew_at, ranked = self._rankings.get(key, (0, []))
        if not ranked or (now := self._clock()) > renew_at + _LIFETIME_SECONDS / 2:
            return None
        if now > renew_at and key not in self._renewing:
            self._renewing.add(key)
            return None
        return min(ranked, key=lambda host: start_round(starting.get(host.name, 0)))

    def remember(self, key: str, ranked: list[HostRow], fleet_size: int) -> None:
        """Cache a ranking, unless the fleet is small enough to rank for every create."""
        now = self._clock()
        self._rankings = {
            other: entry
            for other, entry in self._rankings.items()
            if entry[0] + _LIFETIME_SECONDS > now
        }
        self._renewing &= self._rankings.keys() - {key}
        if fleet_size > _SMALL_FLEET:
            self._rankings[key] = now + _LIFETIME_SECONDS / 2, [h for h in ranked if h.has_gateway]

    def drop(self, key: str, host: HostRow) -> None:
        """Remove a host that has declined a sandbox from the cached ranking."""
        if key in self._rankings:
            renew_at, ranked = self._rankings[key]
            self._rankings[key] = renew_at, [other for other in ranked if other.name != host.name]
