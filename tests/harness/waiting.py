import asyncio
import inspect
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from fireyard.model.errors import FireyardError

# Nothing asserts on speed. This only keeps a broken test from waiting for ever.
PATIENCE_SECONDS = float(os.environ.get("FIREYARD_TEST_PATIENCE", 120))


def eventually(probe, seconds=PATIENCE_SECONDS, explain=None):
    """Return the probe's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, (
            f"still {explain() if explain else value!r} after {seconds:g} seconds"
        )
        time.sleep(0.1)
    return value


@contextmanager
def repeating(action, pause=0.2):
    """Keep doing it on another thread for the block, whether or not the platform refuses."""
    is_over = threading.Event()

    def repeat():
        while not is_over.wait(pause):
            with suppress(FireyardError):
                action()

    with ThreadPoolExecutor() as threads:
        running = threads.submit(repeat)
        try:
            yield
        finally:
            is_over.set()
        running.result()


async def until(probe, seconds=PATIENCE_SECONDS):
    """Like `eventually`, for an event loop. The probe may be a coroutine function."""
    deadline = time.monotonic() + seconds
    while True:
        value = probe()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"still {value!r} after {seconds:g} seconds"
        await asyncio.sleep(0.01)
