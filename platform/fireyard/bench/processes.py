"""Measure the memory, file descriptors and CPU time of processes, from /proc."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_ENDED = (FileNotFoundError, ProcessLookupError)


@dataclass(frozen=True)
class Footprint:
    """The proportional set size and the open file descriptors of some processes."""

    pss_mib: float
    descriptors: int


def footprint_of(pids: Iterable[int]) -> Footprint:
    """Return the total footprint of the processes and their descendants."""
    kib = descriptors = 0
    for process in _with_descendants(pids):
        with suppress(*_ENDED):
            rollup = (process / "smaps_rollup").read_text()
            kib += sum(map(int, re.findall(r"^Pss:\s+(\d+)", rollup, re.M)))
            descriptors += len(os.listdir(process / "fd"))
    return Footprint(kib / 1024, descriptors)


def cpu_seconds_of(pid: int) -> float:
    """Return the CPU time of a process and its descendants, including those that exited."""
    ticks = 0
    for process in _with_descendants([pid]):
        with suppress(*_ENDED):
            ticks += sum(map(int, _status_of(process)[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def _with_descendants(pids: Iterable[int]) -> Iterator[Path]:
    children: dict[int, list[int]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(*_ENDED):
            children.setdefault(int(_status_of(process)[1]), []).append(int(process.name))
    waiting = list(pids)
    while waiting:
        pid = waiting.pop()
        waiting += children.get(pid, [])
        yield Path(f"/proc/{pid}")


def _status_of(process: Path) -> list[str]:
    """The fields of proc_pid_stat(5), from `state` on."""
    return (process / "stat").read_bytes().rpartition(b")")[2].decode().split()
