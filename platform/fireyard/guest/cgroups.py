"""A cgroup for each command, to find its processes and to stop them from starving the agent."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_AGENT = _ROOT / "agent"
_COMMANDS = _ROOT / "commands"
_OTHERS = _ROOT / "others"
_CONTROLLERS = "+cpu +memory +pids"
_MIB = 1024 * 1024
_AGENT_RESERVE_BYTES = 40 * _MIB
_INIT_PID = 1
_GATHERING_PASSES = 10
_FREEZING_SECONDS = 1
_POLL_SECONDS = 0.002


def prepare() -> None:
    """Set up the hierarchy and move the agent into it. Safe to repeat after a restart."""
    (_ROOT / "cgroup.subtree_control").write_text(_CONTROLLERS)
    _AGENT.mkdir(exist_ok=True)
    (_AGENT / "cgroup.procs").write_text("0")
    (_AGENT / "cpu.weight").write_text("1000")
    (_AGENT / "memory.min").write_text(str(_AGENT_RESERVE_BYTES))
    Path("/proc/self/oom_score_adj").write_text("-1000")
    _COMMANDS.mkdir(exist_ok=True)
    (_COMMANDS / "cgroup.subtree_control").write_text(_CONTROLLERS)
    (_COMMANDS / "memory.max").write_text(str(_memory_bytes() - _AGENT_RESERVE_BYTES))
    _OTHERS.mkdir(exist_ok=True)
    thaw(_top_level_groups())  # An earlier agent may have died during a freeze.


def find_user_groups() -> list[Path]:
    """Return running cgroups that together hold every process but init and the agent."""
    # Root may move a process anywhere. The root cgroup cannot be frozen, and the agent's must not.
    for _ in range(_GATHERING_PASSES):  # A process may fork as it is moved.
        if not (strays := _find_strays()):
            break
        _OTHERS.mkdir(exist_ok=True)
        for pid in strays:
            with suppress(ProcessLookupError):
                (_OTHERS / "cgroup.procs").write_text(pid)
    return [group for group in _top_level_groups() if "1" not in _read(group / "cgroup.freeze")]


def freeze(groups: list[Path]) -> None:
    """Freeze the cgroups, and wait briefly for their processes to stop."""
    _set_frozen(groups, "1")
    # A process that is blocked in the kernel is not reported as frozen, but runs no more code of
    # its own. So this only waits for system calls, such as `getrandom`, that are about to return.
    deadline = time.monotonic() + _FREEZING_SECONDS
    for group in groups:
        while "frozen 0" in _read(group / "cgroup.events") and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def thaw(groups: list[Path]) -> None:
    """Let the cgroups' processes run again."""
    _set_frozen(groups, "0")


def user_cpu_microseconds() -> int:
    """Return the CPU time that user processes have had, including those that have ended."""
    lines = (line.split() for group in _top_level_groups() for line in _read(group / "cpu.stat"))
    return sum(int(value) for name, value in lines if name == "usage_usec")


def _set_frozen(groups: list[Path], value: str) -> None:
    for group in groups:
        with suppress(FileNotFoundError):  # The group has been removed.
            (group / "cgroup.freeze").write_text(value)


def _top_level_groups() -> list[Path]:
    with os.scandir(_ROOT) as entries:
        return [Path(entry) for entry in entries if entry.is_dir() and entry.name != _AGENT.name]


def _find_strays() -> list[str]:
    pids = {*_read(_ROOT / "cgroup.procs"), *_read(_AGENT / "cgroup.procs")}
    pids -= {str(_INIT_PID), str(os.getpid())}
    return [pid for pid in pids if os.path.exists(f"/proc/{pid}/exe")]  # Kernel threads have none.


def _read(file: Path) -> list[str]:
    try:
        return file.read_text().splitlines()
    except OSError:  # The group has been removed.
        return []


def _memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class CommandGroup:
    """The cgroup that holds every process of one command."""

    def __init__(self, command_id: str) -> None:
        """Create the cgroup. Raise FileExistsError if an earlier agent started this command."""
        self._path = _COMMANDS / command_id
        self._path.mkdir()
        (self._path / "pids.max").write_text(str(_memory_bytes() // _MIB))

    @property
    def members_file(self) -> str:
        """The file that a process writes to in order to join the cgroup."""
        return str(self._path / "cgroup.procs")

    def is_populated(self) -> bool:
        """Return whether any process is still in the cgroup."""
        return "populated 1" in _read(self._path / "cgroup.events")

    def is_busy(self) -> bool:
        """Return whether any thread is running, or is waiting for a disk."""
        for thread in _read(self._path / "cgroup.threads"):
            with suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
                status = Path("/proc", thread, "stat").read_bytes()
                if status.rpartition(b") ")[2].startswith((b"R", b"D")):
                    return True
        return False

    def ran_out_of_memory(self) -> bool:
        """Return whether the OOM killer has killed any process in the cgroup."""
        counters = dict(line.split() for line in _read(self._path / "memory.events"))
        return counters.get("oom_kill", "0") != "0"

    def send(self, number: int) -> None:
        """Send a signal to every process in the cgroup."""
        if number == signal.SIGKILL:
            # One atomic kill, which a fork bomb cannot outrun.
            with suppress(OSError):  # The group has just been removed, so it was empty.
                (self._path / "cgroup.kill").write_text("1")
            return
        for pid in _read(self._path / "cgroup.procs"):
            with suppress(ProcessLookupError):
                os.kill(int(pid), number)

    def remove_if_empty(self) -> None:
        """Remove the cgroup, unless it still has processes."""
        with suppress(OSError):
            self._path.rmdir()
