"""Telling the host about commands that end with no client reading their exit."""

import threading


class UnreadEnds:
    """A counter that one call at a time waits on."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._count = 0
        self._calls = 0

    def add(self) -> None:
        """Count one more end."""
        with self._changed:
            self._count += 1
            self._changed.notify_all()

    def await_change(self, *, seen: int | None, wait: float) -> dict[str, int]:
        """Return the count once it differs from `seen`, or after `wait` seconds.

        The host repeats this call after each snapshot, so a new call ends the earlier call.
        """
        with self._changed:
            self._calls = this_call = self._calls + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._count != seen or self._calls != this_call, wait)
            return {"count": self._count}
