"""Return the memory of deleted sandboxes to the operating system."""

import asyncio
import gc

from fireyard.model import limits
from fireyard.system.allocator import set_heap_thresholds, trim_heap

_TRIM_DELAY_SECONDS = 0.5


def prepare_heap() -> None:
    """Tune the allocator and the garbage collector. Call this once, after start-up."""
    # By default malloc gives each large buffer back, and the next is faulted in page by page.
    set_heap_thresholds(largest_buffer_bytes=256 * limits.KIB, spare_bytes=limits.MIB)
    gc.freeze()  # Later collections skip everything that was loaded at start-up.


class HeapTrimmer:
    """Trims the heap after a short delay, once for any number of requests."""

    def __init__(self) -> None:
        self._is_scheduled = False

    def trim_soon(self) -> None:
        """Schedule a trim, unless a trim is already scheduled."""
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_later(_TRIM_DELAY_SECONDS, self._trim)

    def _trim(self) -> None:
        self._is_scheduled = False
        gc.collect()
        trim_heap()
