"""Taking samples."""

import math
import time
from collections.abc import Callable, Sequence

from fireyard.system.programs import HostError

Probe = Callable[[], float]
"""It does something once, and returns the seconds that the part of interest took."""

_PATIENCE_SECONDS = 300


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turn(samples: int, *probes: Probe | None, rest_seconds: float = 0.02) -> list[list[float]]:
    """Each probe's samples. In turns, they meet the same disturbances and equally cold caches."""
    taken: list[list[float]] = [[] for _ in probes]
    for _ in range(samples):
        for probe, own in zip(probes, taken, strict=True):
            if probe:
                time.sleep(rest_seconds)
                own.append(probe())
    return taken


def percentile(samples: Sequence[float], rank: int = 50) -> float:
    """By nearest rank, so it is always one of the samples."""
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


def milliseconds(samples: Sequence[float], rank: int = 50) -> float:
    return 1000 * percentile(samples, rank)


def wait_until(is_so: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not is_so():
        if time.monotonic() > deadline:
            raise HostError(f"Waited {_PATIENCE_SECONDS} seconds in vain for {what}.")
        time.sleep(0.2)
