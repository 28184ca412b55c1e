"""The figures of a replay."""

import math

from pydantic import BaseModel

from fireyard.planning.policy import ScalingPolicy
from fireyard.simulation.replay import Replay, Run
from fireyard.simulation.scenario import Scenario

_MOST_PERIODS = 288


class Outcome(BaseModel):
    fleet: str
    warm_hit_percent: float | None
    """Of all creates, the refused ones too. Null if there were none."""
    refusals: int
    refusal_percent: float | None
    host_hours: float
    times_perfect: float | None
    peak_hosts: int


class Period(BaseModel):
    """Sandboxes and hosts are the most at any second of it."""

    hour: float
    sandboxes: int
    hosts: int
    perfect_hosts: int
    creates: int
    warm_hits: int
    refusals: int


class Report(BaseModel):
    scenario: Scenario
    policy: ScalingPolicy
    hours: float
    creates: int
    needed_host_hours: float
    """What a perfect forecast would use if hosts booted at once."""
    autoscaled: Outcome
    perfect: Outcome
    fixed: Outcome
    timeline: list[Period]


def summarise(replay: Replay, scenario: Scenario, policy: ScalingPolicy) -> Report:
    return Report(
        scenario=scenario,
        policy=policy,
        hours=round(len(replay.needed_hosts) / 3600, 3),
        creates=sum(replay.workload.creates),
        needed_host_hours=round(sum(replay.needed_hosts) / 3600, 1),
        autoscaled=_outcome("autoscaled", replay.autoscaled, replay),
        perfect=_outcome("perfect forecast", replay.perfect, replay),
        fixed=_outcome("fixed at peak", replay.fixed, replay),
        timeline=_timeline(replay),
    )


def _outcome(name: str, run: Run, replay: Replay) -> Outcome:
    creates = sum(replay.workload.creates)
    return Outcome(
        fleet=name,
        warm_hit_percent=_ratio(100 * sum(run.hits), creates),
        refusals=sum(run.refusals),
        refusal_percent=_ratio(100 * sum(run.refusals), creates),
        host_hours=round(sum(run.hosts) / 3600, 1),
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
