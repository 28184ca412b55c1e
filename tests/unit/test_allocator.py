"""Threads give back the memory of large buffers."""

import subprocess
import sys

_PROGRAM = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from fireyard.system.allocator import set_heap_thresholds

def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) // 256

def use_buffers(_):
    for _ in range(2):
        buffer = b"x" * 2**23
        together.wait()
        del buffer
        together.wait()

if sys.argv[1] == "set":
    set_heap_thresholds(largest_buffer_bytes=2**21, spare_bytes=2**22)
before, together = resident_mib(), threading.Barrier(6)
with ThreadPoolExecutor(6) as threads:
    list(threads.map(use_buffers, range(6)))
    print(resident_mib() - before)
"""


def kept_mib(thresholds):
    return int(subprocess.check_output([sys.executable, "-c", _PROGRAM, thresholds]))


def test_idle_threads_do_not_keep_the_buffers_that_they_freed():
    assert kept_mib("set") < 8 < kept_mib("default")
