"""Whether user processes have run since the last snapshot, which decides if it is saved again."""

import threading

from . import cgroups

# A thaw wakes every sleeping process for an instant. That much is not counted as running.
_SETTLING_SECONDS = 0.1
_THAW_MICROSECONDS = 20_000


class Activity:
    """Compares the CPU time of user processes with what it was at the last snapshot."""

    def __init__(self) -> None:
        self._when_flushed: int | None = None
        self._has_run_since_flush = True
        self._when_frozen = 0
        self._when_settled: int | None = None

    def note_flushing(self) -> None:
        """Record that a flush begins. A process that runs later may leave the disks incomplete."""
        self._when_flushed = cgroups.user_cpu_microseconds()

    def note_freezing(self) -> None:
        """Record that a freeze begins, which will itself wake every process."""
        self._has_run_since_flush = cgroups.user_cpu_microseconds() != self._when_flushed

    def note_frozen(self) -> None:
        """Record that a snapshot is about to be taken."""
        self._when_frozen, self._when_settled = cgroups.user_cpu_microseconds(), None

    def note_thawed(self) -> None:
        """Measure again, once the processes have gone back to sleep."""
        timer = threading.Timer(_SETTLING_SECONDS, self._settle)
        timer.daemon = True
        timer.start()

    def report(self) -> dict[str, bool]:
        """Answer `machine.activity`."""
        return {"has_run": cgroups.user_cpu_microseconds() != self._when_settled}

    def _settle(self) -> None:
        used = cgroups.user_cpu_microseconds()
        if not self._has_run_since_flush and used - self._when_frozen <= _THAW_MICROSECONDS:
            self._when_settled = used


ACTIVITY = Activity()
