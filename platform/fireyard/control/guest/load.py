"""Whether a guest is doing work that nobody is attached to."""

from fireyard.control.guest.client import Guest, read_reply
from fireyard.control.runtime.clock import Clock
from fireyard.model.errors import FireyardError
from fireyard.model.fields import Model

_WINDOW_SECONDS = 60
_BUSY_PERCENT_OF_ONE_VCPU = 10


class _Sample(Model):
    at: float
    cpu_percent: float
    """Of all the guest's vCPUs together."""


class _Usage(Model):
    now: float
    samples: list[_Sample]


async def is_busy(guest: Guest, clock: Clock) -> bool:
    """Watch the guest's CPU for a minute. A guest that gives no figures is not busy."""
    try:
        await _recent_percentages(guest)  # The agent takes no samples until it is first asked.
        await clock.sleep(_WINDOW_SECONDS)
        percentages = await _recent_percentages(guest)
    except FireyardError:
        return False
    return sum(percentages) * guest.sandbox.vcpus > _BUSY_PERCENT_OF_ONE_VCPU * len(percentages)


async def _recent_percentages(guest: Guest) -> list[float]:
    if (reply := await guest.call_if_awake("machine.usage")) is None:
        return []
    usage = read_reply(_Usage, reply)
    return [each.cpu_percent for each in usage.samples if usage.now - each.at < _WINDOW_SECONDS]
