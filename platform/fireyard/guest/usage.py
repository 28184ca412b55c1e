"""Samples of the VM's CPU, memory and disk use. Sampling starts when the host first asks."""

import os
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

_INTERVAL_SECONDS = 5
_FIRST_INTERVAL_SECONDS = 0.1
_KEPT_SAMPLES = 720


class Usage:
    """Keeps the last hour of samples."""

    def __init__(self) -> None:
        self._samples: deque[dict[str, float]] = deque(maxlen=_KEPT_SAMPLES)
        self._ticks: tuple[int, int] | None = None
        self._lock = threading.Lock()

    def read(self) -> dict[str, Any]:
        """Return the samples, starting the sampling thread if necessary."""
        with self._lock:
            if self._ticks is None:
                self._ticks = _busy_and_all_ticks()
                threading.Thread(target=self._sample_forever, daemon=True).start()
            if not self._samples:
                time.sleep(_FIRST_INTERVAL_SECONDS)
                self._sample()
            return {"now": time.time(), "samples": list(self._samples)}

    def forget(self) -> None:
        """Drop the samples taken so far."""
        with self._lock:
            self._samples.clear()

    def _sample_forever(self) -> None:
        while True:
            time.sleep(_INTERVAL_SECONDS)
            with self._lock:
                self._sample()

    def _sample(self) -> None:
        (busy_before, all_before), self._ticks = self._ticks or (0, 0), _busy_and_all_ticks()
        busy, ticks = self._ticks[0] - busy_before, self._ticks[1] - all_before
        rows = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
        memory = {row[0]: int(row[1]) * 1024 for row in rows}
        disk = os.statvfs("/")
        self._samples.append(
            {
                "at": time.time(),
                "cpu_percent": round(100 * busy / max(ticks, 1), 2),
                "memory_total": memory["MemTotal:"],
                "memory_used": memory["MemTotal:"] - memory["MemAvailable:"],
                "memory_cached": memory["Cached:"],
                "disk_total": disk.f_blocks * disk.f_frsize,
                "disk_used": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
            }
        )


def _busy_and_all_ticks() -> tuple[int, int]:
    with open("/proc/stat") as counters:
        user, nice, system, idle, waiting, irq, soft_irq = map(int, next(counters).split()[1:8])
    busy = user + nice + system + irq + soft_irq
    return busy, busy + idle + waiting
