"""A detached process with a log and a pid file.

The process inherits a lock on its pid file, and counts as running exactly while that lock is held.
Neither a reboot nor a reused process id can fake the lock.
"""

import fcntl
import os
import signal
import struct
import subprocess
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fireyard.local.layout import DataDir
from fireyard.system.programs import HostError, log_tail

_WHOLE_FILE = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_STOP_SECONDS = 30


@dataclass(frozen=True)
class Service:
    """A named background process. A service with no `command` can be inspected and stopped."""

    data: DataDir
    name: str
    command: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)
    stop_signal: signal.Signals = signal.SIGTERM

    @property
    def log(self) -> Path:
        """Return the file that receives the process's output."""
        return self.data.logs / f"{self.name}.log"

    def is_running(self) -> bool:
        """Return whether a process holds the lock on the pid file."""
        try:
            with self._pid_file.open("rb") as file:
                holder = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE)
        except FileNotFoundError:
            return False
        return bool(struct.unpack_from("h", holder)[0] != fcntl.F_UNLCK)

    def require_running(self) -> None:
        """Raise HostError, with the end of the log, if the process is not running."""
        if not self.is_running():
            raise HostError(f"{self.name} stopped. The end of {self.log}:\n{log_tail(self.log)}")

    def start(self) -> None:
        """Start the process in its own session, with `settings` added to the environment."""
        with self._pid_file.open("a") as pid_file, self.log.open("ab") as log:
            fcntl.fcntl(pid_file, fcntl.F_OFD_SETLK, _WHOLE_FILE)
            pid_file.truncate(0)
            process = subprocess.Popen(
                self.command,
                env=os.environ | self.settings,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[pid_file.fileno()],
                start_new_session=True,
            )
            pid_file.write(f"{process.pid}\n")
        threading.Thread(target=process.wait, daemon=True).start()

    def read_environment(self) -> dict[str, str]:
        """Return the environment that the running process was started with."""
        pid = int(self._pid_file.read_text())
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
        return {name: value for name, _, value in (entry.partition("=") for entry in entries)}

    def send(self, number: signal.Signals) -> None:
        """Send a signal to the process, if it is running."""
        if self.is_running():
            with suppress(ProcessLookupError, ValueError):  # The process is exiting or starting.
                os.kill(int(self._pid_file.read_text()), number)

    @property
    def _pid_file(self) -> Path:
        return self.data.pid_files / f"{self.name}.pid"


def stop_all(services: Iterable[Service]) -> None:
    """Stop the services together, and kill any that is still running after a timeout."""
    running = [service for service in services if service.is_running()]
    for last_resort in (None, signal.SIGKILL):
        for service in running:
            service.send(last_resort or service.stop_signal)
        deadline = time.monotonic() + _STOP_SECONDS
        while running and time.monotonic() < deadline:
            time.sleep(0.02)
            running = [service for service in running if service.is_running()]
    if running:
        raise HostError(
            f"{running[0].name} is still running after SIGKILL. Check `dmesg` for a stuck disk, "
            "then run `fireyard down` again."
        )
