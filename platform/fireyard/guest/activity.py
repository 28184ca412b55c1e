"""Whether user processes have run since the last snapshot, which decides if it is saved again."""

import threading

from . import cgroups

# A thaw wakes every sleeping process for an instant. That much is not counted as running.
_SETTLING_SECONDS = 0.1
_THAW_MICROSECONDS = 20_000


class Activity:
    """Compares the CPU time of user processes with what it was when they were last frozen."""

    def __init__(self) -> None:
        self._when_frozen = 0
        self._when_settled: int | None = None

    def note_frozen(self) -> None:
        """Start counting from now. A snapshot is about to be taken."""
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
        if used - self._when_frozen <= _THAW_MICROSECONDS:
            self._when_settled = used


ACTIVITY = Activity()
