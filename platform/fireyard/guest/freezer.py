"""Keeps user processes stopped across a snapshot, until the kernel's generator is reseeded.

Every clone of a snapshot starts with the same generator state. The host therefore freezes user
processes before it takes a snapshot, and `machine.refresh` thaws them after it has reseeded.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import cgroups
from .activity import ACTIVITY

_TICK_SECONDS = 1


class Freezer:
    """Freezes user processes under a lease, and delays new commands until the thaw."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._frozen: list[Path] | None = None
        self._lease_seconds = 0.0

    def freeze(self, *, lease_seconds: float) -> None:
        """Stop all user processes, or renew the lease if they are stopped.

        The processes thaw when the lease runs out, so a dead worker cannot leave them frozen.
        """
        with self._changed:
            self._lease_seconds = lease_seconds
            if self._frozen is None:
                ACTIVITY.note_freezing()
                groups = cgroups.find_user_groups()
                threading.Thread(target=self._expire, args=(groups,), daemon=True).start()
                self._frozen = groups
            cgroups.freeze(self._frozen)
            ACTIVITY.note_frozen()

    def thaw(self) -> None:
        """Let user processes run again, if they are frozen."""
        if self._frozen is None:  # A command that is slow to start may be holding the lock.
            return
        with self._changed:
            cgroups.thaw(self._frozen or [])
            self._frozen = None
            self._changed.notify_all()
        ACTIVITY.note_thawed()

    @contextmanager
    def thawed(self) -> Iterator[None]:
        """Wait until user processes may run, and put off any freeze until the block ends."""
        with self._changed:
            self._changed.wait_for(lambda: self._frozen is None)
            yield

    def _expire(self, groups: list[Path]) -> None:
        # Count ticks, because the clock may jump past any deadline while the VM is paused.
        with self._changed:
            while not self._changed.wait_for(lambda: self._frozen is not groups, _TICK_SECONDS):
                self._lease_seconds -= _TICK_SECONDS
                if self._lease_seconds <= 0:
                    self.thaw()


FREEZER = Freezer()
