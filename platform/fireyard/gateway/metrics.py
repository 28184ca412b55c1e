"""The gateway's Prometheus metrics."""

import mmap
from itertools import product

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

_KINDS = list(product(("dns", "tcp", "tls", "http", "https"), ("refused", "allowed")))
_PLACES = {kind: place for place, kind in enumerate(_KINDS)}
_COUNTER_BYTES = 8


class DecisionCounts(Collector):
    """Counts egress decisions in shared memory, so that one shard can report all shards."""

    def __init__(self, shards: int) -> None:
        self._counts = memoryview(mmap.mmap(-1, shards * len(_KINDS) * _COUNTER_BYTES)).cast("Q")

    def add(self, shard: int, protocol: str, is_allowed: bool) -> None:
        """Count one decision. Each shard has its own counters, so no lock is needed."""
        place = _PLACES[protocol, "allowed" if is_allowed else "refused"]
        self._counts[shard * len(_KINDS) + place] += 1

    def collect(self) -> list[CounterMetricFamily]:
        """Return the totals of all shards, by protocol and outcome."""
        decisions = CounterMetricFamily(
            "fireyard_gateway_decisions", "Egress decisions.", labels=["protocol", "outcome"]
        )
        for kind, place in _PLACES.items():
            decisions.add_metric(kind, sum(self._counts[place :: len(_KINDS)]))
        return [decisions]
