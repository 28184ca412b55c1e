"""Control groups, v1 or v2.

The worker also uses a VMM's cgroup to find and kill the VMM. Unlike a process id, a cgroup is never
reused for another process. The cgroup exists before the VMM does, so no crash can leave a VMM
untracked.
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
_WEIGHT_OF_ONE = {1: 1024, 2: 100}  # The default weight in each version of cgroups.
_KILL_SECONDS = 60
_JOIN = 'set -e; while [ "$1" != -- ]; do echo $$ >"$1"; shift; done; shift; exec "$@"'


@dataclass(frozen=True)
class CgroupLimits:
    """The most CPU, memory and threads that a cgroup's processes may use together."""

    cpus: float
    memory_bytes: int
    tasks: int
    weight: int = 1
    """The group's share of busy CPUs, against that of a group with the weight 1."""


@dataclass(frozen=True)
class Hierarchies:
    """The host's cgroup version, and the mount point of each controller."""

    version: int
    roots: dict[str, Path]


@cache
def find_hierarchies() -> Hierarchies:
    """Find the cgroup mounts, preferring v2. Raise `HostError` if a controller is missing."""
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
    """A cgroup, named by its path below each hierarchy's root. The cgroup need not exist."""

    name: str

    def child(self, name: str) -> "Cgroup":
        """Return the cgroup `name` below this cgroup, without creating anything."""
        return Cgroup(f"{self.name}/{name}")

    def children(self) -> list["Cgroup"]:
        """List the cgroups that exist directly below this cgroup."""
        below = (path for folder in self._folders() for path in folder.glob("*"))
        return [self.child(name) for name in {path.name for path in below if path.is_dir()}]

    @property
    def member_files(self) -> list[Path]:
        """The files to which a process writes its id in order to join."""
        return [folder / "cgroup.procs" for folder in self._folders()]

    def joining(self, command: list[str]) -> list[str]:
        """Wrap `command` in a shell that joins the cgroup before the command starts."""
        return ["/bin/sh", "-c", _JOIN, "sh", *map(str, self.member_files), "--", *command]

    def create(self, limits: CgroupLimits) -> None:
        """Create the cgroup if it is missing, and set its limits."""
        for folder in self._folders():
            folder.mkdir(parents=True, exist_ok=True)
        quota = int(limits.cpus * _CPU_PERIOD_MICROSECONDS)
        if find_hierarchies().version == 2:
            for ancestor in reversed(Path(self.name).parents):
                Cgroup(str(ancestor))._write("cgroup.subtree_control", "+cpu +memory +pids")
            self._write("cpu.max", f"{quota} {_CPU_PERIOD_MICROSECONDS}")
            self._write("cpu.weight", _WEIGHT_OF_ONE[2] * limits.weight)
            self._write("memory.max", limits.memory_bytes)
        else:
            self._write("cpu.cfs_period_us", _CPU_PERIOD_MICROSECONDS)
            self._write("cpu.cfs_quota_us", quota)
            self._write("cpu.shares", _WEIGHT_OF_ONE[1] * limits.weight)
            self._write("memory.limit_in_bytes", limits.memory_bytes)
        self._write("pids.max", limits.tasks)

    def pids(self) -> list[int]:
        """List the cgroup's processes. A missing cgroup has none."""
        return [int(pid) for pid in self._read("cgroup.procs")]

    def ran_out_of_memory(self) -> bool:
        """Return whether the kernel's OOM killer has killed a process in the cgroup."""
        name = "memory.events" if find_hierarchies().version == 2 else "memory.oom_control"
        return dict(line.split() for line in self._read(name)).get("oom_kill", "0") != "0"

    def unwritten_bytes(self) -> int:
        """Return how much file data the group has written that is not yet on disk."""
        prefix = "file_" if find_hierarchies().version == 2 else ""
        counters = dict(line.split() for line in self._read("memory.stat"))
        return sum(int(counters.get(prefix + name, 0)) for name in ("dirty", "writeback"))

    def destroy(self) -> None:
        """Kill every process in this cgroup and its descendants, and remove the cgroups."""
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
        # The pids hierarchy is joined first, because `pids` reads that hierarchy.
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
