"""The summary of a replay. The field names are the command's JSON output."""

import math

from pydantic import BaseModel

from fireyard.planning.policy import ScalingPolicy
from fireyard.simulation.replay import FleetRun, Replay
from fireyard.simulation.scenario import Scenario
from fireyard.simulation.trace import Reading

_MOST_PERIODS = 288


class FleetOutcome(BaseModel):
    """One fleet's service level and cost. `refusals` are creates that found no capacity."""

    fleet: str
    warm_hit_percent: float | None
    """A share of all creates, including failed creates. Null if there were no creates."""
    refusals: int
    refusal_percent: float | None
    host_hours: float
    cost: float | None
    """The host-hours at the scenario's `host_price`. Null if there is no price."""
    times_perfect: float | None
    peak_hosts: int


class Period(BaseModel):
    """One interval of the timeline. `sandboxes` and the host counts are the interval's peaks."""

    hour: float
    sandboxes: int
    hosts: int
    perfect_hosts: int
    creates: int
    warm_hits: int
    refusals: int


class Choice(BaseModel):
    """One way to meet the target for rejected creates."""

    outcome: FleetOutcome
    options: list[str]
    """The options to add to `fireyard fleet simulate` to repeat this outcome."""
    steps: list[str]
    """How to apply the choice to a platform."""


class Recommendation(BaseModel):
    """The choices that meet the target, cheapest first."""

    max_rejected_percent: float
    choices: list[Choice]
    problem: str | None
    """Why there is no choice."""


class Report(BaseModel):
    """The inputs and the results of one simulation."""

    scenario: Scenario
    policy: ScalingPolicy
    hours: float
    creates: int
    needed_host_hours: float
    """What a perfect forecast would use if hosts booted at once."""
    autoscaled: FleetOutcome
    perfect: FleetOutcome
    fixed: FleetOutcome
    timeline: list[Period]
    trace: Reading | None = None
    compared: list[FleetOutcome] = []
    recommendation: Recommendation | None = None


def summarise(replay: Replay, scenario: Scenario, policy: ScalingPolicy) -> Report:
    """Reduce a replay's figures for each second to totals and a short timeline."""
    return Report(
        scenario=scenario,
        policy=policy,
        hours=round(len(replay.needed_hosts) / 3600, 3),
        creates=sum(replay.workload.creates),
        needed_host_hours=round(sum(replay.needed_hosts) / 3600, 1),
        autoscaled=outcome_of("autoscaled", replay.autoscaled, replay, scenario),
        perfect=outcome_of("perfect forecast", replay.perfect, replay, scenario),
        fixed=outcome_of("fixed at peak", replay.fixed, replay, scenario),
        timeline=_timeline(replay),
    )


def outcome_of(name: str, run: FleetRun, replay: Replay, scenario: Scenario) -> FleetOutcome:
    """Return the totals of one fleet that served the replay's workload."""
    price = scenario.host_price
    creates = sum(replay.workload.creates)
    return FleetOutcome(
        fleet=name,
        warm_hit_percent=_ratio(100 * sum(run.hits), creates),
        refusals=sum(run.refusals),
        refusal_percent=_ratio(100 * sum(run.refusals), creates),
        host_hours=round(sum(run.hosts) / 3600, 1),
        cost=None if price is None else round(sum(run.hosts) / 3600 * price, 2),
        times_perfect=_ratio(sum(run.hosts), sum(replay.perfect.hosts)),
        peak_hosts=max(run.hosts),
    )


def _timeline(replay: Replay) -> list[Period]:
    seconds = len(replay.needed_hosts)
    width = math.ceil(seconds / _MOST_PERIODS)
    return [
        Period(
            hour=round(part.start / 3600, 4),
            sandboxes=max(replay.workload.wanted[part]),
            hosts=max(replay.autoscaled.hosts[part]),
            perfect_hosts=max(replay.perfect.hosts[part]),
            creates=sum(replay.workload.creates[part]),
            warm_hits=sum(replay.autoscaled.hits[part]),
            refusals=sum(replay.autoscaled.refusals[part]),
        )
        for part in (slice(start, start + width) for start in range(0, seconds, width))
    ]


def _ratio(part: int, whole: int) -> float | None:
    return round(part / whole, 3) if whole else None
