"""Detecting whether a guest is busy, even though no client is attached."""

from fireyard.control.guest.client import Guest
from fireyard.control.runtime.clock import Clock
from fireyard.model.errors import FireyardError
from fireyard.model.guest_protocol.machine import MachineUsage

_WINDOW_SECONDS = 60
_BUSY_PERCENT_OF_ONE_VCPU = 10


async def is_busy(guest: Guest, clock: Clock) -> bool:
    """Watch the guest's CPU for a minute. A guest that reports no samples is not busy."""
    try:
        await _recent_percentages(guest)  # The agent takes no samples until it is first asked.
        await clock.sleep(_WINDOW_SECONDS)
        percentages = await _recent_percentages(guest)
    except FireyardError:
        return False
    return sum(percentages) * guest.sandbox.vcpus > _BUSY_PERCENT_OF_ONE_VCPU * len(percentages)


async def _recent_percentages(guest: Guest) -> list[float]:
    if (usage := await guest.call_if_awake(MachineUsage())) is None:
        return []
    return [each.cpu_percent for each in usage.samples if usage.now - each.at < _WINDOW_SECONDS]
