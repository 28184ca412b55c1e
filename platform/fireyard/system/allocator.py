"""Control when glibc's malloc returns freed memory to the operating system."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_libc = ctypes.CDLL(None)


def set_heap_thresholds(largest_buffer_bytes: int, spare_bytes: int) -> None:
    """Return larger buffers as soon as they are freed, and keep `spare_bytes` atop each heap.

    By default, malloc adapts both thresholds to the largest buffer that has been freed. Threads
    have separate heaps, so each thread can then keep twice that size.
    """
    _libc.mallopt(_M_MMAP_THRESHOLD, largest_buffer_bytes)
    _libc.mallopt(_M_TRIM_THRESHOLD, spare_bytes)


def trim_heap() -> None:
    """Return every free page. `free` returns only the pages at the top of a heap."""
    _libc.malloc_trim(0)
