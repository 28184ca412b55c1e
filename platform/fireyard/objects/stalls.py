"""A timeout for a blocking call that has stopped making progress.

A socket's timeout is not enough, because every byte of a trickle restarts that timeout.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")


class StallTimeout:
    """Runs one blocking call, and fails it after `seconds` without progress."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._progressed_at = time.monotonic()
        self._is_paused = False
        self._has_stalled = False

    def run(self, call: Callable[[], Result], after_stall: Callable[[], object] | None) -> Result:
        """Return the call's result, or raise TimeoutError.

        A thread cannot be interrupted, so a stalled call is left behind. That call fails when it
        next reports progress, and `after_stall` runs once it has ended.
        """
        outcome: Future[Result] = Future()

        def work() -> None:
            try:
                outcome.set_result(call())
            except BaseException as error:  # noqa: BLE001 - The caller raises it.
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        while not wait([outcome], self._seconds / 4).done:
            if not self._is_paused and time.monotonic() - self._progressed_at > self._seconds:
                self._has_stalled = True
                if after_stall:
                    outcome.add_done_callback(lambda _: after_stall())
                raise self._stalled()
        return outcome.result()

    def note_progress(self) -> None:
        """Restart the timeout. Raise `TimeoutError` if the call has already been abandoned."""
        if self._has_stalled:
            raise self._stalled()
        self._progressed_at = time.monotonic()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock while the call waits for something that is not being watched."""
        self.note_progress()
        self._is_paused = True
        try:
            yield
        finally:
            self._progressed_at = time.monotonic()
            self._is_paused = False

    def _stalled(self) -> TimeoutError:
        return TimeoutError(f"the transfer made no progress for {self._seconds:g} seconds")
