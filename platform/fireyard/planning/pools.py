"""How many VMs a pool keeps warm: enough for the creates that arrive while it replaces one."""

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
        """From a claim until its replacement is ready. The claim is noticed a tick late."""
        refill = _UNMEASURED_REFILL_SECONDS if self.refill_seconds is None else self.refill_seconds
        return refill + _TICK_SECONDS


def observe(
    demand: PoolDemand, arrivals: int, seconds: float, refill_seconds: float | None
) -> PoolDemand:
    """Add the creates of the last `seconds`, and the time that a VM took to start, if one did."""
    seconds = max(seconds, 0.0)
    # Over a window near the lead time, one create would pass for a steady stream.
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
    """`now` must carry a time zone."""
    expected = demand.per_second * demand.lead_seconds
    # Independent arrivals vary by the square root of their mean. Batches show in `burst`.
    wanted = max(expected, demand.burst) + _DEVIATIONS * math.sqrt(expected)
    scheduled = [schedule.min_size for schedule in spec.schedules if _is_open(schedule, now)]
    return min(max(round(wanted), spec.min_size, *scheduled), spec.max_size)


def _fade(count: float, arrivals: int, seconds: float, memory_seconds: float) -> float:
    """Arrivals are taken as spread over the tick, so that a late tick does not look a burst."""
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
    """A time that the clocks skip or repeat has two. The wider window is the safe one."""
    return [local.replace(fold=fold).astimezone(UTC) for fold in (0, 1)]
