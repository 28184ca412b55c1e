"""Serve one workload with three fleets: autoscaled, perfectly forecast, and fixed at peak."""

import math
from collections import deque
from dataclasses import dataclass, field, replace

from fireyard.model import limits
from fireyard.planning.policy import ScalingPolicy
from fireyard.simulation.autoscaler import TICK_SECONDS, VirtualAutoscaler
from fireyard.simulation.fleet import VirtualFleet, VirtualHost
from fireyard.simulation.patterns import Curve
from fireyard.simulation.scenario import Scenario, invalid_input
from fireyard.simulation.workload import Workload, draw_workload, expected_creates, sandbox_seconds


@dataclass
class FleetRun:
    """What one fleet did in each second."""

    hits: list[int] = field(default_factory=list)
    refusals: list[int] = field(default_factory=list)
    hosts: list[int] = field(default_factory=list)
    """The hosts that are paid for: booting, serving and draining."""


@dataclass(frozen=True)
class Replay:
    """A workload, and the result of serving it with each of the three fleets."""

    workload: Workload
    needed_hosts: list[int]
    """The fewest hosts that hold each second's sandboxes and pool."""
    autoscaled: FleetRun
    perfect: FleetRun
    fixed: FleetRun


def replay(curve: Curve, scenario: Scenario, policy: ScalingPolicy) -> Replay:
    """Simulate the demand curve. Raise `InvalidRequestError` if the run would be too large."""
    check_size(curve, scenario, runs=1)
    workload = draw_workload(curve, scenario)
    needed = [
        math.ceil((sandboxes + pool) / scenario.host_sandboxes)
        for sandboxes, pool in zip(workload.wanted, workload.pool_targets[1:], strict=True)
    ]

    # Both reference fleets always have room, so they differ only in cost.
    most = max(workload.at_start, *workload.wanted) + scenario.pool_max
    roomy = _serve(workload, VirtualFleet([VirtualHost("all", most, 0)], scenario), None)
    perfect = replace(roomy, hosts=_highest_ahead(needed, math.ceil(policy.host_boot_seconds)))
    fixed = replace(roomy, hosts=[max(needed)] * len(needed))
    return Replay(workload, needed, autoscale(workload, scenario, policy), perfect, fixed)


def autoscale(workload: Workload, scenario: Scenario, policy: ScalingPolicy) -> FleetRun:
    """Serve the workload with the autoscaled fleet."""
    fleet = VirtualFleet([], scenario)
    autoscaler = VirtualAutoscaler(fleet, scenario, policy)
    autoscaler.start(workload.at_start, workload.pool_targets[0])
    return _serve(workload, fleet, autoscaler)


def _serve(
    workload: Workload, fleet: VirtualFleet, autoscaler: VirtualAutoscaler | None
) -> FleetRun:
    run = FleetRun()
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
    """Return each second's peak need over the next `seconds`, as a host is paid for as it boots."""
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


def check_size(curve: Curve, scenario: Scenario, runs: int) -> None:
    """Raise `InvalidRequestError` if that many runs of the simulation would be too much work."""
    hours = curve[-1].seconds / 3600
    pool_min = max([scenario.pool_min, *(window.min_size for window in scenario.pool_schedule)])
    slot_hours = sandbox_seconds(curve) / 3600 + pool_min * hours
    host_hours = max(slot_hours / scenario.host_sandboxes, scenario.min_hosts * hours)
    for floor in scenario.floor:
        seconds = min(floor.until_seconds, curve[-1].seconds) - max(floor.from_seconds, 0)
        host_hours += floor.hosts * seconds / 3600
    peak = max(point.sandboxes for point in curve)
    in_all = f" in {runs} runs" if runs > 1 else ""
    for size, limit, unit in (
        (peak, limits.SIMULATED_SANDBOXES, "sandboxes at once"),
        (runs * expected_creates(curve, scenario), limits.SIMULATED_CREATES, f"creates{in_all}"),
        (runs * host_hours, limits.SIMULATED_HOST_HOURS, f"host-hours{in_all}"),
    ):
        if size > limit:
            raise invalid_input(
                f"This simulation needs about {size:,.0f} {unit}, and the limit is {limit:,}. "
                "Simulate fewer sandboxes or a shorter time."
            )
