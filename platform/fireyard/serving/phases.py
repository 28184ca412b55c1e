"""Dividing a request's time into named phases.

Tasks that a request starts share its stopwatch, so code at any depth can name a phase.
"""

import time
from collections import defaultdict
from collections.abc import Mapping
from contextvars import ContextVar


class Stopwatch:
    """The seconds of each phase, in the order in which the phases first ended."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._last = time.monotonic()

    def end(self, phase: str, within: Mapping[str, float]) -> None:
        """End a phase. Its time is what remains after the phases `within` it."""
        now = time.monotonic()
        for name, seconds in within.items():
            self.seconds[name] += seconds
        self.seconds[phase] += max(0, now - self._last - sum(within.values()))
        self._last = now


_STOPWATCH: ContextVar[Stopwatch] = ContextVar("stopwatch")


def start() -> Stopwatch:
    """Start timing the rest of this task."""
    _STOPWATCH.set(stopwatch := Stopwatch())
    return stopwatch


def end(phase: str, within: Mapping[str, float] | None = None) -> None:
    """End a phase, if this task is being timed. `within` has phases that another process timed."""
    if stopwatch := _STOPWATCH.get(None):
        stopwatch.end(phase, within or {})
