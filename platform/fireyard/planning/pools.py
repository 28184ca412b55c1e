"""Size a warm pool to cover the creates that arrive while a claimed VM is being replaced."""

import math
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict

from fireyard.model.pools import DAYS, PoolSchedule, PoolSpec

_TICK_SECONDS = 1.0
_RATE_SECONDS = 60.0
_RATE_LEADS = 10
_BURST_SECONDS = 300.0
_UNMEASURED_REFILL_SECONDS = 2.0
_REFILL_WEIGHT = 0.2
_DEVIATIONS = 3.0


class PoolDemand(BaseModel):
    """Moving averages of one pool's creates and refill time."""

    model_config = ConfigDict(frozen=True)

    per_second: float = 0.0
    """Creates, averaged over a minute or more."""
    recent: float = 0.0
    """Creates within about one lead time."""
    burst: float = 0.0
    """The highest `recent`, fading over some minutes."""
    refill_seconds: float | None = None

    @property
    def lead_seconds(self) -> float:
        """The time from a claim until its replacement is ready, with a tick to notice the claim."""
        refill = _UNMEASURED_REFILL_SECONDS if self.refill_seconds is None else self.refill_seconds
        return refill + _TICK_SECONDS


def observe(
    demand: PoolDemand, arrivals: int, seconds: float, refill_seconds: float | None
) -> PoolDemand:
    """Add the creates of the last `seconds`, and a VM's start time if a VM started."""
    seconds = max(seconds, 0.0)
    # Over a window near the lead time, one create would look like a steady stream.
    window = max(_RATE_SECONDS, _RATE_LEADS * demand.lead_seconds)
    counted = _fade(demand.per_second * window, arrivals, seconds, window)
    recent = _fade(demand.recent, arrivals, seconds, demand.lead_seconds)
    return PoolDemand(
        per_second=counted / window,
        recent=recent,
        burst=max(recent, _fade(demand.burst, 0, seconds, _BURST_SECONDS)),
        refill_seconds=_blend_refill(demand.refill_seconds, refill_seconds),
    )


def pool_target(demand: PoolDemand, spec: PoolSpec, now: datetime) -> int:
    """Return the number of VMs that the pool should keep. `now` must have a time zone."""
    expected = demand.per_second * demand.lead_seconds
    # Independent arrivals vary by the square root of their mean. Batches show in `burst`.
    wanted = max(expected, demand.burst) + _DEVIATIONS * math.sqrt(expected)
    scheduled = [schedule.min_size for schedule in spec.schedules if _is_open(schedule, now)]
    return min(max(round(wanted), spec.min_size, *scheduled), spec.max_size)


def _fade(count: float, arrivals: int, seconds: float, memory_seconds: float) -> float:
    """Decay a count exponentially, and add new arrivals.

    Arrivals are spread over the tick, so that a late tick does not look like a burst.
    """
    elapsed = seconds / memory_seconds
    kept_of_arrivals = -math.expm1(-elapsed) / elapsed if elapsed else 1.0
    return count * math.exp(-elapsed) + arrivals * kept_of_arrivals


def _blend_refill(known: float | None, measured: float | None) -> float | None:
    if measured is None:
        return known
    measured = max(measured, 0.0)
    return measured if known is None else known + _REFILL_WEIGHT * (measured - known)


def _is_open(schedule: PoolSchedule, now: datetime) -> bool:
    zone = ZoneInfo(schedule.time_zone)
    start, end = time.fromisoformat(schedule.start), time.fromisoformat(schedule.end)
    today = now.astimezone(zone).date()
    for day in (today, today - timedelta(days=1)):
        if DAYS[day.weekday()] not in schedule.days:
            continue
        last_day = day if end > start else day + timedelta(days=1)
        opens = min(_readings(datetime.combine(day, start, zone)))
        closes = max(_readings(datetime.combine(last_day, end, zone)))
        if opens <= now < closes:
            return True
    return False


def _readings(local: datetime) -> list[datetime]:
    """Return both UTC readings of a local time, which differ when the clocks change.

    The caller picks the reading that makes the schedule's window wider.
    """
    return [local.replace(fold=fold).astimezone(UTC) for fold in (0, 1)]
