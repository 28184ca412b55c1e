"""The state that the autoscaler keeps between decisions."""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from fireyard.planning import forecast
from fireyard.planning.fleet import FleetView
from fireyard.planning.forecast import History, Sample
from fireyard.planning.policy import ScalingPolicy

_LONGEST_GAP_SECONDS = 120
_PEAKS = 30
_MOST_DOUBLINGS = 3


class Backoff(NamedTuple):
    """A pause in a group's launches, after a launch has failed."""

    until: float
    failures: int
    error: str


class Memory(BaseModel):
    """The autoscaler's history. It is stored as JSON, so the field names must not change."""

    model_config = ConfigDict(frozen=True)

    demand: History = ()
    peaks: History = ()
    """The highest forecast in each slice of the last `scale_in_after_seconds`."""
    backoffs: dict[str, Backoff] = {}
    watched_since: float = 0.0
    """The start of the current unbroken run of decisions."""
    decided_at: float | None = None


def update_state(state: Memory, view: FleetView, policy: ScalingPolicy) -> tuple[int, Memory]:
    """Return the forecast for a new view of the fleet, and the updated state."""
    demand = forecast.record(state.demand, view, policy)
    forecast_mib = forecast.forecast_mib(demand, view, policy)
    is_unbroken = (
        state.decided_at is not None and 0 <= view.now - state.decided_at <= _LONGEST_GAP_SECONDS
    )
    return forecast_mib, Memory(
        demand=demand,
        peaks=_add_peak(state.peaks, Sample(view.now, forecast_mib), policy),
        backoffs=_update_backoffs(state.backoffs, view, policy),
        watched_since=state.watched_since if is_unbroken else view.now,
        decided_at=view.now,
    )


def _add_peak(peaks: History, new: Sample, policy: ScalingPolicy) -> History:
    width = policy.scale_in_after_seconds / _PEAKS
    oldest = new.at - policy.scale_in_after_seconds - width
    kept = [peak for peak in peaks if oldest < peak.at <= new.at]
    if kept and new.at - kept[-1].at < width:
        kept[-1] = Sample(kept[-1].at, max(kept[-1].mib, new.mib))
    else:
        kept.append(new)
    return tuple(kept)


def _update_backoffs(
    backoffs: dict[str, Backoff], view: FleetView, policy: ScalingPolicy
) -> dict[str, Backoff]:
    longest = policy.launch_backoff_seconds * 2**_MOST_DOUBLINGS
    updated = {}
    for group in view.groups:
        last = backoffs.get(group.name)
        # An old error must not block a group for ever when no launch is pending.
        is_new_failure = last is None or (group.unfilled > 0 and view.now >= last.until)
        if group.launch_error and is_new_failure:
            failures = last.failures if last else 0
            wait = policy.launch_backoff_seconds * 2 ** min(failures, _MOST_DOUBLINGS)
            updated[group.name] = Backoff(view.now + wait, failures + 1, group.launch_error)
        elif last and (group.launch_error or view.now < last.until + longest):
            updated[group.name] = last
    return updated
