"""One workload, served by the autoscaler, by a perfect forecast, and by a fleet of peak size."""

import math
from collections import deque
from dataclasses import dataclass, field, replace

from fireyard.model import limits
from fireyard.planning.policy import ScalingPolicy
from fireyard.simulation.autoscaler import TICK_SECONDS, VirtualAutoscaler
from fireyard.simulation.fleet import Host, VirtualFleet
from fireyard.simulation.patterns import Curve
from fireyard.simulation.scenario import Scenario, refusal
from fireyard.simulation.workload import Workload, draw_workload, expected_creates, sandbox_seconds


@dataclass
class Run:
    """What one fleet did in each second."""

    hits: list[int] = field(default_factory=list)
    refusals: list[int] = field(default_factory=list)
    hosts: list[int] = field(default_factory=list)
    """Those that are paid for: booting, serving and draining."""


@dataclass(frozen=True)
class Replay:
    workload: Workload
    needed_hosts: list[int]
    """The fewest that hold each second's sandboxes and pool."""
    autoscaled: Run
    perfect: Run
    fixed: Run


def replay(curve: Curve, scenario: Scenario, policy: ScalingPolicy) -> Replay:
    _check_size(curve, scenario)
    workload = draw_workload(curve, scenario)
    needed = [
        math.ceil((sandboxes + pool) / scenario.host_sandboxes)
        for sandboxes, pool in zip(workload.wanted, workload.pool_targets[1:], strict=True)
    ]

    fleet = VirtualFleet([], scenario)
    autoscaler = VirtualAutoscaler(fleet, scenario, policy)
    autoscaler.start(workload.at_start, workload.pool_targets[0])
    autoscaled = _serve(workload, fleet, autoscaler)

    # Both yardsticks always have room, so they serve alike and differ only in what they cost.
    most = max(workload.at_start, *workload.wanted) + scenario.pool_max
    roomy = _serve(workload, VirtualFleet([Host("all", most, 0)], scenario), None)
    perfect = replace(roomy, hosts=_highest_ahead(needed, math.ceil(policy.host_boot_seconds)))
    fixed = replace(roomy, hosts=[max(needed)] * len(needed))
    return Replay(workload, needed, autoscaled, perfect, fixed)


def _serve(workload: Workload, fleet: VirtualFleet, autoscaler: VirtualAutoscaler | None) -> Run:
    run = Run()
    long_ago = -limits.SIMULATED_HOURS * 3600
    fleet.create(workload.at_start, long_ago)
    fleet.resize_pool(workload.pool_targets[0], long_ago)
    seconds = zip(workload.creates, workload.deletes, workload.pool_targets[1:], strict=True)
    for now, (creates, deletes, pool_target) in enumerate(seconds):
        fleet.delete(deletes)
        hits, refused = fleet.create(creates, now)
        run.hits.append(hits)
        run.refusals.append(refused)
        # The pool's loop sees this second's claims only at its end.
        fleet.resize_pool(pool_target, now + 1)
        if autoscaler:
            if now % TICK_SECONDS == 0:
                autoscaler.tick(now, sum(run.refusals[-60:]), pool_target)
            run.hosts.append(len(fleet.hosts) + len(autoscaler.booting))
    return run


def _highest_ahead(needed: list[int], seconds: int) -> list[int]:
    """A host is paid for from one boot before it is needed."""
    highest = []
    candidates: deque[int] = deque()
    for now in reversed(range(len(needed))):
        while candidates and needed[candidates[-1]] <= needed[now]:
            candidates.pop()
        candidates.append(now)
        if candidates[0] > now + seconds:
            candidates.popleft()
        highest.append(needed[candidates[0]])
    return highest[::-1]


def _check_size(curve: Curve, scenario: Scenario) -> None:
    hours = curve[-1].seconds / 3600
    slot_hours = sandbox_seconds(curve) / 3600 + scenario.pool_min * hours
    host_hours = max(slot_hours / scenario.host_sandboxes, scenario.min_hosts * hours)
    peak = max(point.sandboxes for point in curve)
    for size, limit, unit in (
        (peak, limits.SIMULATED_SANDBOXES, "sandboxes at once"),
        (expected_creates(curve, scenario), limits.SIMULATED_CREATES, "creates"),
        (host_hours, limits.SIMULATED_HOST_HOURS, "host-hours"),
    ):
        if size > limit:
            raise refusal(
                f"This simulation needs about {size:,.0f} {unit}, and the limit is {limit:,}. "
                "Simulate fewer sandboxes or a shorter time."
            )
