"""Take timing samples, and summarise them."""

import math
import time
from collections.abc import Callable, Sequence

from fireyard.system.programs import HostError

Probe = Callable[[], float]
"""A probe does an operation once, and returns the seconds that the measured part took."""

_TIMEOUT_SECONDS = 300


def seconds_of(work: Callable[[], object]) -> float:
    """Call `work`, and return the seconds that the call took."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def sample_interleaved(
    samples: int, *probes: Probe | None, rest_seconds: float = 0.02
) -> list[list[float]]:
    """Return each probe's samples. A probe that is None gets an empty list.

    The probes alternate, so that they meet the same disturbances and equally cold caches.
    """
    taken: list[list[float]] = [[] for _ in probes]
    for _ in range(samples):
        for probe, own in zip(probes, taken, strict=True):
            if probe:
                time.sleep(rest_seconds)
                own.append(probe())
    return taken


def percentile(samples: Sequence[float], rank: int = 50) -> float:
    """Return a percentile by nearest rank, so the result is always one of the samples."""
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


def milliseconds(samples: Sequence[float], rank: int = 50) -> float:
    """Return a percentile of samples in seconds, converted to milliseconds."""
    return 1000 * percentile(samples, rank)


def wait_until(condition: Callable[[], object], what: str) -> None:
    """Poll a condition, and raise `HostError` if it is still false after five minutes."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise HostError(f"Timed out after {_TIMEOUT_SECONDS} seconds waiting for {what}.")
        time.sleep(0.2)
