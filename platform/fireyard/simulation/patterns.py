"""Demand as a curve, and the built-in curves."""

import math
from collections.abc import Callable
from itertools import pairwise
from random import Random
from typing import Literal, NamedTuple

from pydantic import Field

from fireyard.model import limits
from fireyard.model.fields import Request

_DAY_MINUTES = 24 * 60
_NIGHT_SHARE = 0.3
_BURSTY_PERCENT = 20
_BURST_SHARE_OF_TIME = 0.1
_BURST_MINUTES = (5, 30)


class Point(NamedTuple):
    """The number of sandboxes that are wanted at one time."""

    seconds: int
    sandboxes: float


Curve = list[Point]
"""How many sandboxes are wanted at once. It starts at 0 seconds, and is straight between points."""

_SHAPES: dict[str, Callable[[int, int], float]] = {
    "daily": lambda minute, _: (
        _NIGHT_SHARE + (1 - _NIGHT_SHARE) * math.sin(math.pi * minute / _DAY_MINUTES) ** 2
    ),
    "bursty": lambda _minute, _: 1.0,
    "step": lambda minute, minutes: 1.0 if minutes < 3 * minute <= 2 * minutes else 0.5,
}


class Pattern(Request):
    """A built-in shape of demand, with its size and length."""

    pattern: Literal["daily", "bursty", "step"] = "daily"
    sandboxes: int = Field(default=10_000, ge=0, le=limits.SIMULATED_SANDBOXES)
    hours: int = Field(default=24, ge=1, le=limits.SIMULATED_HOURS)
    burst_percent: float | None = Field(default=None, ge=0, le=1000)

    def curve(self, seed: int) -> Curve:
        """Return the demand at each minute. The seed determines when the bursts occur."""
        minutes = self.hours * 60
        shape = _SHAPES[self.pattern]
        percent = self.burst_percent
        if percent is None:
            percent = _BURSTY_PERCENT if self.pattern == "bursty" else 0
        bursting = _burst_minutes(minutes, Random(f"bursts {seed}"))
        curve = []
        for minute in range(minutes + 1):
            factor = 1 + percent / 100 if minute in bursting else 1
            curve.append(Point(minute * 60, self.sandboxes * shape(minute, minutes) * factor))
        return curve


def _burst_minutes(minutes: int, random: Random) -> set[int]:
    left = round(minutes * _BURST_SHARE_OF_TIME)
    quiet = minutes - left
    lengths = []
    while left:
        lengths.append(min(random.randint(*_BURST_MINUTES), left))
        left -= lengths[-1]
    breaks = [0, *sorted(random.sample(range(1, quiet), len(lengths)))]
    bursting: set[int] = set()
    end = 0
    for (earlier, later), length in zip(pairwise(breaks), lengths, strict=True):
        start = end + later - earlier
        end = start + length
        bursting.update(range(start, end))
    return bursting
