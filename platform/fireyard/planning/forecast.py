"""Forecast the capacity that the fleet needs one boot time from now.

A burst is over before a host that was launched for it can join. So spare capacity is sized on the
usual demand, and medians keep a burst from being read as a trend or as the new usual.
"""

from statistics import median
from typing import NamedTuple

from fireyard.planning.fleet import FleetView
from fireyard.planning.policy import ScalingPolicy

_SAMPLES_PER_BOOT = 15
_BOOTS_REMEMBERED = 6
_SLOPE_SAMPLES = 3
_FEWEST_SLOPES = 5
# Only the last minute's unmet demand is counted, but those sandboxes would have run for longer.
_UNMET_DEMAND_MINUTES = 5


class Sample(NamedTuple):
    """An amount of memory at a time, in seconds since the epoch."""

    at: float
    mib: int


History = tuple[Sample, ...]


def record(history: History, view: FleetView, policy: ScalingPolicy) -> History:
    """Return the history without expired samples, and with a new sample if one is due."""
    oldest = view.now - _BOOTS_REMEMBERED * policy.host_boot_seconds
    kept = [sample for sample in history if oldest < sample.at <= view.now]
    if not kept or view.now - kept[-1].at >= policy.host_boot_seconds / _SAMPLES_PER_BOOT:
        kept.append(Sample(view.now, view.demand_mib))
    return tuple(kept[-_BOOTS_REMEMBERED * _SAMPLES_PER_BOOT :])


def forecast_mib(history: History, view: FleetView, policy: ScalingPolicy) -> int:
    """Return the memory needed for demand, its growth, spare capacity and the warm pools."""
    demand = view.demand_mib
    slope = _slope(history)
    # Both are capped at the current demand, so that past demand cannot keep hosts running.
    usual = min(demand, median(mib + slope * (view.now - at) for at, mib in history))
    growth = min(demand, max(slope, 0) * policy.host_boot_seconds)
    sudden_growth = max(growth, min(demand, _climb(history) * policy.host_boot_seconds))
    present = demand + sudden_growth + _hidden_demand_mib(view)
    wanted = max(
        (usual + growth) * (1 + policy.spare_capacity_percent / 100),
        present * (1 + policy.burst_spare_capacity_percent / 100),
    )
    return round(wanted) + view.pool_mib


def _slope(history: History) -> float:
    """Return the median trend of the whole history, in MiB a second."""
    slopes = _slopes(history, _SLOPE_SAMPLES)
    return median(slopes) if len(slopes) >= _FEWEST_SLOPES else 0.0


def _climb(history: History) -> float:
    """Return the slope of the last few samples if every sample rose, or else 0.

    A steady ramp therefore counts as growth, and a single jump does not.
    """
    slopes = _slopes(history[-_FEWEST_SLOPES - 1 :], 1)
    return median(slopes) if len(slopes) >= _FEWEST_SLOPES and min(slopes) > 0 else 0.0


def _slopes(history: History, apart: int) -> list[float]:
    pairs = zip(history, history[apart:], strict=False)
    return [(late.mib - early.mib) / (late.at - early.at) for early, late in pairs]


def _hidden_demand_mib(view: FleetView) -> int:
    """Estimate the demand that a full fleet hides.

    Retries inflate unmet demand, so the estimate can at most double the fleet. Creates that wait
    in the queue hide nothing.
    """
    capacity = sum(host.capacity_mib for host in view.hosts)
    unmet = max(view.demand_mib - view.queued_mib - capacity, 0)
    return max(min(unmet * _UNMET_DEMAND_MINUTES, capacity) - unmet, 0)
