"""Return the memory of deleted sandboxes to the operating system."""

import asyncio
import ctypes
import gc

from fireyard.model import limits

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TRIM_DELAY_SECONDS = 0.5

_libc = ctypes.CDLL(None)


def prepare_heap() -> None:
    """Tune the allocator and the garbage collector. Call this once, after start-up."""
    # By default malloc gives each large buffer back, and the next is faulted in page by page.
    _libc.mallopt(_M_MMAP_THRESHOLD, 256 * limits.KIB)
    _libc.mallopt(_M_TRIM_THRESHOLD, limits.MIB)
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
        _libc.malloc_trim(0)  # `free` returns only the top of the heap.
