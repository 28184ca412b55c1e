"""Deciding which heartbeats carry the inventory: the list of the host's VMs and snapshots.

Two mechanisms limit the load that heartbeats put on control, and they have different jobs.
Control's `HeartbeatInterval` limits how often a heartbeat is sent. That interval grows with the
size of the fleet, but must stay well below the time after which a silent host is unready.
`InventorySchedule` limits how often a heartbeat includes the inventory, whose check against the
database is most of a heartbeat's cost. That interval grows with the length of the inventory, so
that a full host costs control no more than a nearly empty host.
"""

import time
from collections.abc import Callable

from fireyard.model.hosts import Heartbeat, HeartbeatResponse

_SECONDS_PER_ENTRY = 0.1
_LONGEST_SECONDS = 30


class InventorySchedule:
    """Omits the inventory from heartbeats for 0.1 seconds per entry, and at most 30 seconds.

    The inventory is sent at once if a VM has died, if the last heartbeat got no response, or if the
    last response asked for a removal.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._dead: set[tuple[str, int]] = set()
        self._is_in_sync = False
        self._due_at = 0.0

    def trim(self, heartbeat: Heartbeat) -> Heartbeat:
        """Return the heartbeat to send, without its inventory unless the inventory is due."""
        dead = _dead_in(heartbeat)
        has_no_news = self._is_in_sync and dead <= self._dead
        self._dead, self._is_in_sync = dead, False
        if has_no_news and self._clock() < self._due_at:
            return heartbeat.model_copy(update={"vms": None, "snapshots": []})
        entries = len(heartbeat.vms or ()) + len(heartbeat.snapshots)
        self._due_at = self._clock() + min(entries * _SECONDS_PER_ENTRY, _LONGEST_SECONDS)
        return heartbeat

    def record_response(self, response: HeartbeatResponse) -> None:
        """Record control's response. Without this call, the next heartbeat has the inventory."""
        self._is_in_sync = not (response.remove or response.unwanted_snapshots)


def _dead_in(heartbeat: Heartbeat) -> set[tuple[str, int]]:
    return {
        (vm_id, vm.generation)
        for vm_id, vm in (heartbeat.vms or {}).items()
        if vm.status in ("broken", "stopped")
    }
