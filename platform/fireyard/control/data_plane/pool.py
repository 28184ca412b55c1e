"""Starting and stopping a replica's data processes, and choosing one for each connection."""

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from fireyard.control.data_plane.bulk import is_bulk
from fireyard.control.data_plane.process import REPORT_SECONDS, Report
from fireyard.control.runtime import metrics
from fireyard.serving.handover import Link, Origin
from fireyard.system.fork_server import ForkServer

log = logging.getLogger(__name__)

Adopt = Callable[[socket.socket, Origin, bytes], None]

_BUSY_CPU_SHARE = 0.6
_IDLE_SECONDS = 300
_SILENT_SECONDS = 5 * REPORT_SECONDS
_STOP_SECONDS = 6
_STOP_POLL_SECONDS = 0.02


@dataclass(eq=False)
class _Process:
    link: Link
    report: Report | None = None
    reported_at: float = 0
    used_at: float = field(default_factory=time.monotonic)
    sent: int = 0
    """The connections that were sent since the last report."""

    @property
    def is_busy(self) -> bool:
        return self.report is not None and self.report.cpu_share > _BUSY_CPU_SHARE

    @property
    def load(self) -> tuple[bool, int]:
        return self.is_busy, self.sent + (self.report.requests if self.report else 0)


class DataProcesses:
    """Keeps one data process, and adds more, up to `most`, while all of them are busy."""

    def __init__(self, forks: ForkServer, most: int) -> None:
        self._forks = forks
        self._most = most
        self._processes: list[_Process] = []

    def route(self, head: bytes) -> Link | None:
        """Return the link to the process for a request, or None to serve the request here."""
        if not is_bulk(head):
            return None
        now = time.monotonic()
        ready = [each for each in self._processes if now - each.reported_at < _SILENT_SECONDS]
        if (chosen := min(ready, key=lambda process: process.load, default=None)) is None:
            return None
        chosen.sent, chosen.used_at = chosen.sent + 1, now
        return chosen.link

    async def scale_forever(self, adopt: Adopt) -> None:
        """Follow the load. `adopt` serves the connections that the processes send back."""
        while True:
            processes = self._processes
            if len(processes) < self._most and all(process.is_busy for process in processes):
                self._start(adopt)
            for process in processes[1:]:
                if time.monotonic() - process.used_at > _IDLE_SECONDS:
                    process.link.close()
                    processes.remove(process)
            metrics.DATA_PROCESSES.set(len(processes))
            await asyncio.sleep(REPORT_SECONDS)

    async def stop(self) -> None:
        """Let each process finish its requests, for as long as this process would."""
        for process in self._processes:
            with suppress(ProcessLookupError):
                if process.report:
                    os.kill(process.report.pid, signal.SIGTERM)
        deadline = time.monotonic() + _STOP_SECONDS
        while any(each.report for each in self._processes) and time.monotonic() < deadline:
            await asyncio.sleep(_STOP_POLL_SECONDS)

    def _start(self, adopt: Adopt) -> None:
        ours, theirs = Link.new_pair()
        process = _Process(Link(ours))
        with theirs:
            try:
                self._forks.start(theirs)
            except OSError as error:
                log.error("cannot start data processes until control restarts: %s", error)
                self._most = 0

        def note(message: bytes) -> None:
            process.report = report = Report.model_validate_json(message)
            process.reported_at, process.sent = time.monotonic(), 0
            if report.connections:
                process.used_at = process.reported_at
            metrics.add_tally(report.tally)

        self._processes.append(process)
        process.link.listen(adopt, note, on_close=lambda: self._processes.remove(process))
