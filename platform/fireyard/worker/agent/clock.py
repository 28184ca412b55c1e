"""Correcting the drift of a running guest's clock. A guest cannot reach a time server."""

import time

from fireyard.model.guest_protocol.machine import MachineAdjustClock
from fireyard.worker.agent.channel import GuestChannel

# Past this, the guest's owner has set the clock on purpose.
_LARGEST_DRIFT_NS = 60 * 10**9


def correction_ns(sent_ns: int, guest_ns: int, received_ns: int) -> int:
    """Return what to add to a guest's clock, which was read between two times on the host.

    The result is 0 if the delay of the call could explain the difference.
    """
    offset_ns = (sent_ns + received_ns) // 2 - guest_ns
    return offset_ns if received_ns - sent_ns < abs(offset_ns) <= _LARGEST_DRIFT_NS else 0


async def correct_drift(channel: GuestChannel) -> None:
    """Compare the guest's clock with the host's, and correct any difference."""
    sent_ns = time.time_ns()
    clock = await channel.call(MachineAdjustClock())
    if offset_ns := correction_ns(sent_ns, clock.time_ns, time.time_ns()):
        await channel.call(MachineAdjustClock(offset_ns=offset_ns))
