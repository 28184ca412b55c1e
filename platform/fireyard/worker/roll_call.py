"""When a heartbeat must list the host's VMs and snapshots.

Checking a list against the database is most of what a heartbeat costs control. So unless a VM has
died, it is sent only so often that a host costs the same however much it holds.
"""

import time
from collections.abc import Callable

from fireyard.model.hosts import Heartbeat, HeartbeatResponse

_SECONDS_PER_ENTRY = 0.1
_LONGEST_SECONDS = 30


class RollCall:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._dead: set[tuple[str, int]] = set()
        self._is_agreed = False
        self._due_at = 0.0

    def shorten(self, heartbeat: Heartbeat) -> Heartbeat:
        """Unless control then answers, the next one is whole."""
        dead = _dead_in(heartbeat)
        has_no_news = self._is_agreed and dead <= self._dead
        self._dead, self._is_agreed = dead, False
        if has_no_news and self._clock() < self._due_at:
            return heartbeat.model_copy(update={"vms": None, "snapshots": []})
        entries = len(heartbeat.vms or ()) + len(heartbeat.snapshots)
        self._due_at = self._clock() + min(entries * _SECONDS_PER_ENTRY, _LONGEST_SECONDS)
        return heartbeat

    def note_answer(self, orders: HeartbeatResponse) -> None:
        self._is_agreed = orders.may_omit_vms and not (orders.remove or orders.unwanted_snapshots)


def _dead_in(heartbeat: Heartbeat) -> set[tuple[str, int]]:
    return {
        (vm_id, vm.generation)
        for vm_id, vm in (heartbeat.vms or {}).items()
        if vm.status in ("broken", "stopped")
    }
