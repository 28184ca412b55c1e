"""Random creates and deletes, second by second, whose running total follows a curve.

The workload is drawn once, so that every fleet in a comparison serves the same requests.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from random import Random

from fireyard.planning.pools import PoolDemand, observe, pool_target
from fireyard.simulation.patterns import Curve
from fireyard.simulation.scenario import Scenario

_SETTLING_SECONDS = 600
_EXACT_BELOW = 30


@dataclass(frozen=True)
class Workload:
    """The creates, deletes and pool targets of each simulated second."""

    at_start: int
    creates: list[int]
    deletes: list[int]
    wanted: list[int]
    """The sandboxes that would exist after each second, if every create succeeded."""
    pool_targets: list[int]
    """The target at the start and after each second. A target depends only on earlier creates."""


def draw_workload(curve: Curve, scenario: Scenario) -> Workload:
    """Draw random creates and deletes that follow the curve, using the scenario's seed."""
    random = Random(f"workload {scenario.seed}")
    at_start = alive = round(curve[0].sandboxes)
    creates, deletes, wanted = [], [], []
    for early, late in pairwise(curve):
        seconds = late.seconds - early.seconds
        change = (late.sandboxes - early.sandboxes) / seconds
        for second in range(seconds):
            level = early.sandboxes + change * second
            ending = level / scenario.lifetime_seconds
            # Where the curve falls faster than sandboxes end by themselves, they end early.
            chance = max(ending, -change) / level if level else 1 / scenario.lifetime_seconds
            deletes.append(alive if chance >= 1 else min(_poisson(alive * chance, random), alive))
            creates.append(_poisson(max(ending + change, 0), random))
            alive += creates[-1] - deletes[-1]
            wanted.append(alive)
    return Workload(at_start, creates, deletes, wanted, _pool_targets(at_start, creates, scenario))


def expected_creates(curve: Curve, scenario: Scenario) -> float:
    """Return an upper estimate of the number of creates in a simulation."""
    rises = sum(max(late.sandboxes - early.sandboxes, 0) for early, late in pairwise(curve))
    return rises + sandbox_seconds(curve) / scenario.lifetime_seconds


def sandbox_seconds(curve: Curve) -> float:
    """Return the area under the demand curve."""
    return sum(
        (early.sandboxes + late.sandboxes) / 2 * (late.seconds - early.seconds)
        for early, late in pairwise(curve)
    )


def _pool_targets(at_start: int, creates: list[int], scenario: Scenario) -> list[int]:
    spec, refill = scenario.pool, scenario.refill_seconds
    start = scenario.clock.start
    earlier = round(at_start / scenario.lifetime_seconds * _SETTLING_SECONDS)
    demand = observe(PoolDemand(), earlier, _SETTLING_SECONDS, refill)
    targets = [pool_target(demand, spec, start)]
    for count in creates:
        demand = observe(demand, count, 1, refill)
        targets.append(pool_target(demand, spec, start))
    return _apply_schedules(targets, scenario) if scenario.pool_schedule else targets


def _apply_schedules(targets: list[int], scenario: Scenario) -> list[int]:
    """Raise the targets to the scheduled minimums, which change only on a full minute."""
    spec, clock = scenario.pool, scenario.clock
    spec = spec.model_copy(update={"schedules": scenario.pool_schedule})
    raised, minimum = [], 0
    for second, target in enumerate(targets):
        if second == 0 or (clock.start.second + second) % 60 == 0:
            minimum = pool_target(PoolDemand(), spec, clock.at(second))
        raised.append(max(target, minimum))
    return raised


def _poisson(mean: float, random: Random) -> int:
    if mean >= _EXACT_BELOW:
        return max(round(random.gauss(mean, math.sqrt(mean))), 0)
    count, chance = 0, math.exp(-mean)
    left = random.random() - chance
    while left > 0 and chance:
        count += 1
        chance *= mean / count
        left -= chance
    return count
