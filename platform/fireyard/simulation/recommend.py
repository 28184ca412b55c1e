"""Search for the cheapest settings that keep rejected creates under a target.

Three kinds of change are tried, each on its own: more or less spare capacity, a timed minimum
fleet size ahead of each jump in demand, and a permanent minimum.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache

from fireyard.planning.policy import ScalingPolicy
from fireyard.simulation.clock import Clock
from fireyard.simulation.replay import FleetRun, Replay, autoscale
from fireyard.simulation.report import Choice, Recommendation, outcome_of
from fireyard.simulation.scenario import HostFloor, Scenario

MOST_RUNS = 10
"""The given settings, five values of spare capacity, three sets of floors, and one minimum."""

_SPARE_PERCENTS = (*range(0, 100, 5), 100, 110, 125, 150, 175, 200, 250, 300, 400, 500, 1000)
_FLOOR_ROUNDS = 3
_FLOORS_PER_DAY = 3  # An operator sets each floor by hand.
_STEP_SECONDS = 300
_DAY_SECONDS = 86_400


def recommend(
    given: Replay, scenario: Scenario, policy: ScalingPolicy, max_rejected_percent: float
) -> Recommendation:
    """Return the choices that meet the target. `given` is the replay of the given settings."""
    allowed = sum(given.workload.creates) * max_rejected_percent / 100
    search = _Search(given, scenario, policy, allowed)
    if search.meets_target(given.autoscaled):
        steps = ["Keep the settings as they are."]
        found = [search.choice("no change", given.autoscaled, [], steps), search.change_spare()]
    else:
        found = [search.change_spare(), search.add_floors(), search.raise_minimum()]
    choices = sorted(filter(None, found), key=lambda choice: choice.outcome.host_hours)
    return Recommendation(
        max_rejected_percent=max_rejected_percent,
        choices=choices,
        problem=None if choices else search.explain_failure(),
    )


@dataclass(frozen=True)
class _Search:
    given: Replay
    scenario: Scenario
    policy: ScalingPolicy
    allowed_rejections: float

    def meets_target(self, run: FleetRun) -> bool:
        return sum(run.refusals) <= self.allowed_rejections

    def choice(self, name: str, run: FleetRun, options: list[str], steps: list[str]) -> Choice:
        outcome = outcome_of(name, run, self.given, self.scenario)
        return Choice(outcome=outcome, options=options, steps=steps)

    def change_spare(self) -> Choice | None:
        """Bisect for the least spare capacity that meets the target."""

        @cache
        def run_with(percent: int) -> FleetRun:
            policy = self.policy.model_copy(update={"spare_capacity_percent": percent})
            return autoscale(self.given.workload, self.scenario, policy)

        current, can_lower = (
            self.policy.spare_capacity_percent,
            self.meets_target(self.given.autoscaled),
        )
        values = [v for v in _SPARE_PERCENTS if (v < current if can_lower else v > current)]
        place = bisect_left(values, True, key=lambda value: self.meets_target(run_with(value)))
        if place == len(values):
            return None
        percent = values[place]
        if can_lower and sum(run_with(percent).hosts) >= sum(self.given.autoscaled.hosts):
            return None
        setting = f"spare_capacity_percent={percent}"
        step = (
            f"Set autoscaling.spareCapacityPercent to {percent} in the stack file, or set "
            f"FIREYARD_{setting.upper()}."
        )
        return self.choice(setting, run_with(percent), ["--set", setting], [step])

    def add_floors(self) -> Choice | None:
        """Put a floor ahead of each period with rejections, until the target is met."""
        run, floors = self.given.autoscaled, list[HostFloor]()
        most = _FLOORS_PER_DAY * math.ceil(len(run.hosts) / _DAY_SECONDS)
        for _ in range(_FLOOR_ROUNDS):
            floors = _merge(floors + self._cover_rejections(run))
            if len(floors) > most:
                return None
            scenario = self.scenario.model_copy(update={"floor": self.scenario.floor + floors})
            run = autoscale(self.given.workload, scenario, self.policy)
            if self.meets_target(run):
                clock = scenario.clock
                options = [word for f in floors for word in ("--floor", _as_option(f, clock))]
                steps = [_as_step(floor, clock) for floor in floors]
                return self.choice("timed minimum", run, options, steps)
        return None

    def raise_minimum(self) -> Choice | None:
        """Keep the hosts for the peak at all times."""
        hosts = min(max(self.given.needed_hosts), self.scenario.max_hosts)
        if hosts <= self.scenario.min_hosts:
            return None
        scenario = self.scenario.model_copy(update={"min_hosts": hosts})
        run = autoscale(self.given.workload, scenario, self.policy)
        if not self.meets_target(run):
            return None
        step = f"Set the host group's minSize to {hosts} in the stack file."
        return self.choice(f"min_hosts={hosts}", run, ["--min-hosts", str(hosts)], [step])

    def explain_failure(self) -> str:
        peak, most = max(self.given.needed_hosts), self.scenario.max_hosts
        if peak > most:
            return f"The peak needs {peak:,} hosts, and --max-hosts is {most:,}. Raise the maximum."
        return "None of the settings that were tried meets the target. Raise the target."

    def _cover_rejections(self, run: FleetRun) -> list[HostFloor]:
        """Return floors that start a boot time before each rejection, and end a boot time after."""
        clock, margin = self.scenario.clock, math.ceil(self.policy.host_boot_seconds)
        floors = []
        for at in range(0, len(run.refusals), _STEP_SECONDS):
            if any(run.refusals[at : at + _STEP_SECONDS]):
                needed = max(self.given.needed_hosts[at : at + _STEP_SECONDS + margin])
                start = clock.round_down(at - margin - _STEP_SECONDS, _STEP_SECONDS)
                end = clock.round_down(at + margin + 2 * _STEP_SECONDS - 1, _STEP_SECONDS)
                hosts = min(needed, self.scenario.max_hosts)
                floors.append(HostFloor(hosts=hosts, from_seconds=max(start, 0), until_seconds=end))
        return floors


def _merge(floors: list[HostFloor]) -> list[HostFloor]:
    """Join overlapping floors, because a platform has one floor at a time."""
    merged: list[HostFloor] = []
    for floor in sorted(floors, key=lambda floor: floor.from_seconds):
        if merged and floor.from_seconds <= merged[-1].until_seconds:
            earlier = merged.pop()
            floor = HostFloor(
                hosts=max(earlier.hosts, floor.hosts),
                from_seconds=earlier.from_seconds,
                until_seconds=max(earlier.until_seconds, floor.until_seconds),
            )
        merged.append(floor)
    return merged


def _as_option(floor: HostFloor, clock: Clock) -> str:
    ends = (floor.from_seconds, floor.until_seconds)
    if not any(clock.at(end).second for end in ends) and floor.until_seconds < _DAY_SECONDS:
        texts = [f"{clock.at(end):%H:%M}" for end in ends]
    elif clock.has_dates:
        texts = [f"{clock.at(end):%Y-%m-%dT%H:%M:%SZ}".replace(":00Z", "Z") for end in ends]
    else:
        texts = [f"{end}s" if end % 60 else f"{end // 60}m" for end in ends]
    return f"{'..'.join(texts)}={floor.hosts}"


def _as_step(floor: HostFloor, clock: Clock) -> str:
    minutes = math.ceil((floor.until_seconds - floor.from_seconds) / 60)
    command = f"fireyard fleet scale --min {floor.hosts} --until {minutes}m"
    if floor.from_seconds == 0:
        return f"Have {floor.hosts} hosts ready by {clock.label(0)} UTC, then run `{command}`."
    return f"At {clock.label(floor.from_seconds)} UTC, run `{command}`."
