"""Control groups, v1 or v2.

A VMM's group is also how it is found and ended. Unlike a process id, a group cannot come to mean
another process, and it exists before the VMM does, so no crash can leave one unaccounted for.
"""

import errno
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fireyard.system.mounts import mounts
from fireyard.system.programs import HostError

_CONTROLLERS = ("cpu", "memory", "pids")
# On v1, systemd and container runtimes find the processes to kill through these.
_TRACKERS = ("freezer", "name=systemd")
_CPU_PERIOD_MICROSECONDS = 100_000
_KILL_SECONDS = 60
_JOIN = 'set -e; while [ "$1" != -- ]; do echo $$ >"$1"; shift; done; shift; exec "$@"'


@dataclass(frozen=True)
class CgroupLimits:
    cpus: float
    memory_bytes: int
    tasks: int


@dataclass(frozen=True)
class Hierarchies:
    version: int
    roots: dict[str, Path]


@cache
def find_hierarchies() -> Hierarchies:
    legacy: dict[str, Path] = {}
    for mount in mounts():
        if mount.filesystem == "cgroup2":
            offered = (mount.path / "cgroup.controllers").read_text().split()
            if set(offered).issuperset(_CONTROLLERS):
                return Hierarchies(2, dict.fromkeys(_CONTROLLERS, mount.path))
        elif mount.filesystem == "cgroup":
            legacy |= dict.fromkeys(mount.options & {*_CONTROLLERS, *_TRACKERS}, mount.path)
    if missing := [name for name in _CONTROLLERS if name not in legacy]:
        raise HostError(f"No cgroup hierarchy offers {', '.join(missing)}.")
    return Hierarchies(1, legacy)


@dataclass(frozen=True)
class Cgroup:
    name: str

    def child(self, name: str) -> "Cgroup":
        return Cgroup(f"{self.name}/{name}")

    def children(self) -> list["Cgroup"]:
        below = (path for folder in self._folders() for path in folder.glob("*"))
        return [self.child(name) for name in {path.name for path in below if path.is_dir()}]

    @property
    def member_files(self) -> list[Path]:
        """A process joins by writing its id to each."""
        return [folder / "cgroup.procs" for folder in self._folders()]

    def joining(self, command: list[str]) -> list[str]:
        """The shell joins before it runs the command, which is thus in from its start."""
        return ["/bin/sh", "-c", _JOIN, "sh", *map(str, self.member_files), "--", *command]

    def create(self, limits: CgroupLimits) -> None:
        for folder in self._folders():
            folder.mkdir(parents=True, exist_ok=True)
        quota = int(limits.cpus * _CPU_PERIOD_MICROSECONDS)
        if find_hierarchies().version == 2:
            for ancestor in reversed(Path(self.name).parents):
                Cgroup(str(ancestor))._write("cgroup.subtree_control", "+cpu +memory +pids")
            self._write("cpu.max", f"{quota} {_CPU_PERIOD_MICROSECONDS}")
            self._write("memory.max", limits.memory_bytes)
        else:
            self._write("cpu.cfs_period_us", _CPU_PERIOD_MICROSECONDS)
            self._write("cpu.cfs_quota_us", quota)
            self._write("memory.limit_in_bytes", limits.memory_bytes)
        self._write("pids.max", limits.tasks)

    def pids(self) -> list[int]:
        return [int(pid) for pid in self._read("cgroup.procs")]

    def ran_out_of_memory(self) -> bool:
        name = "memory.events" if find_hierarchies().version == 2 else "memory.oom_control"
        return dict(line.split() for line in self._read(name)).get("oom_kill", "0") != "0"

    def unwritten_bytes(self) -> int:
        """Return how much file data the group has written that is not yet on disk."""
        prefix = "file_" if find_hierarchies().version == 2 else ""
        counters = dict(line.split() for line in self._read("memory.stat"))
        return sum(int(counters.get(prefix + name, 0)) for name in ("dirty", "writeback"))

    def destroy(self) -> None:
        """Kill every process in this group and those below it, and remove them all."""
        for child in self.children():
            child.destroy()
        deadline = time.monotonic() + _KILL_SECONDS
        while not self._kill_and_remove():
            if time.monotonic() > deadline:
                raise HostError(f"The processes of cgroup {self.name} outlived SIGKILL.")
            time.sleep(0.005)

    def _kill_and_remove(self) -> bool:
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for folder in self._folders():
            try:
                folder.rmdir()
            except OSError as error:
                if error.errno == errno.EBUSY:
                    return False
                if error.errno != errno.ENOENT:
                    raise
        return True

    def _folders(self) -> list[Path]:
        roots = find_hierarchies().roots
        # The one that `pids` reads comes first: it is the first joined.
        ordered = dict.fromkeys([roots["pids"], *roots.values()])
        return [root / self.name for root in ordered]

    def _file(self, name: str) -> Path:
        roots = find_hierarchies().roots
        return roots.get(name.partition(".")[0], roots["pids"]) / self.name / name

    def _write(self, name: str, value: int | str) -> None:
        self._file(name).write_text(str(value))

    def _read(self, name: str) -> list[str]:
        try:
            return self._file(name).read_text().splitlines()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENODEV):  # The group is gone.
                return []
            raise
