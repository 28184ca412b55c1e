"""One running command, from its start to the end of the last process that it left behind."""

import fcntl
import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from .cgroups import CommandGroup
from .errors import CallError
from .output import OutputLog, split_unfinished_character
from .spawn import Process, resize_terminal
from .stdin import Input
from .summary import Summary

_READ_BYTES = 64 * 1024
_BACKED_UP_CHECK_SECONDS = 0.25
# How long the first bytes of a character wait for the rest. Binary output may end like that.
_CHARACTER_WAIT_SECONDS = 5.0
# Limits on the output that is still recorded after a command's first process has ended.
_LINGER_SECONDS = 1.0
_LINGER_BYTES = 256 * 1024
_LINGER_CHECK_SECONDS = 0.005
_IDLE_CHECKS = 2


class Command:
    """A started process, with a thread that records its output and its exit."""

    def __init__(
        self,
        info: dict[str, Any],
        process: Process,
        group: CommandGroup,
        output: OutputLog,
        summary: Summary,
        timeout: float | None,
        whole_input: bytes | None,
        on_unread_end: Callable[[], None],
    ) -> None:
        self.group = group
        self.output = output
        self.summary = summary
        self.exit: dict[str, Any] | None = None
        self.is_exit_read = False
        self._on_unread_end = on_unread_end
        self._info = info | {"pid": process.child.pid, "started_at": time.time()}
        self._child = process.child
        self._pipes = dict(process.outputs)
        self._input = None if process.input is None else Input(process.input, info["pty"])
        self._deadline = time.monotonic() + (timeout or math.inf)
        self._timed_out = False
        self._unfinished: dict[str, tuple[bytes, float]] = {}
        self._closing_pipe = threading.Lock()
        self.ended_at = math.inf
        self.note: dict[str, Any] = {}
        if whole_input is not None:
            self.write_input(whole_input, close=True, wait_seconds=0)
        threading.Thread(target=self._follow, daemon=True).start()

    def describe(self) -> dict[str, Any]:
        """Return the command's status, in the form of `CommandInfo`."""
        return self._info | {"exit": self.exit}

    def report_if_unread(self) -> None:
        """Tell the host if the command has ended, and no client is going to read the exit."""
        if self.exit and not (self.is_exit_read or self.output.readers):
            self._on_unread_end()

    def write_input(self, data: bytes, close: bool, wait_seconds: float) -> None:
        """Queue data for the command's stdin, waiting up to `wait_seconds` for room."""
        if self._input is None:
            raise CallError("stdin_closed", "The command was started without `stdin: true`.")
        self._input.write(data, close, wait_seconds)

    def resize(self, cols: int, rows: int) -> None:
        """Resize the command's terminal."""
        if not self._info["pty"]:
            raise CallError("no_terminal", "The command was started without `pty`.")
        with self._closing_pipe:
            for master in self._pipes:
                resize_terminal(master, cols, rows)

    def _follow(self) -> None:
        self._record_until_exit()
        status = self._child.wait()
        self._record_what_is_left()
        self.ended_at = time.monotonic()
        self._info["ended_at"] = time.time()
        self.exit = self._describe_exit(status)
        self.output.finish()
        self.report_if_unread()
        if self._input:
            self._input.abandon()
        # Children may live on. Their output has no reader, but must neither block nor kill them.
        while self._pipes:
            for descriptor in _wait_readable(list(self._pipes), math.inf):
                self._read(descriptor)
        self.group.remove_if_empty()

    def _record_until_exit(self) -> None:
        exited = os.pidfd_open(self._child.pid)
        try:
            while True:
                if self.output.wait_for_room(_BACKED_UP_CHECK_SECONDS):
                    due = min([self._deadline, *(due for _, due in self._unfinished.values())])
                    ready = _wait_readable([exited, *self._pipes], due - time.monotonic())
                else:
                    ready = _wait_readable([exited], 0)
                if exited in ready:
                    return
                for descriptor in ready:
                    self._record(self._pipes[descriptor], self._read(descriptor))
                now = time.monotonic()
                self._flush_unfinished(due_by=now)
                if now >= self._deadline:
                    self._timed_out, self._deadline = True, math.inf
                    self.group.send(signal.SIGKILL)
        finally:
            os.close(exited)

    def _record_what_is_left(self) -> None:
        """Record what is in the pipes, and what the command's children are about to write.

        A filter such as `tee` in `exec > >(tee log)` ends after the shell does. A child may also
        write for ever, so this stops when the children are idle, or at a limit of time or bytes.
        """
        is_pipe = not self._info["pty"]
        budgets = {
            descriptor: _LINGER_BYTES
            + (fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ) if is_pipe else 0)
            for descriptor in self._pipes
        }
        deadline, idle_checks = time.monotonic() + _LINGER_SECONDS, 0
        while True:
            for descriptor, source in list(self._pipes.items()):
                while budgets[descriptor] > 0 and (data := self._read(descriptor)):
                    self._record(source, data)
                    budgets[descriptor] -= len(data)
            is_over = min(budgets.values(), default=0) <= 0 or time.monotonic() > deadline
            if is_over or not self._pipes or idle_checks == _IDLE_CHECKS:
                break
            _wait_readable(list(self._pipes), _LINGER_CHECK_SECONDS)
            idle_checks = 0 if not self._pipes or self.group.is_busy() else idle_checks + 1
        self._flush_unfinished(due_by=math.inf)

    def _read(self, descriptor: int) -> bytes:
        try:
            data = os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            return b""
        except OSError:  # A terminal reports its end as EIO.
            data = b""
        if not data:
            with self._closing_pipe:
                del self._pipes[descriptor]
                os.close(descriptor)
        return data

    def _record(self, source: str, data: bytes) -> None:
        self.summary.append(data)
        held, _ = self._unfinished.pop(source, (b"", 0))
        whole, rest = split_unfinished_character(held + data)
        self.output.append(source, whole)
        if rest:
            self._unfinished[source] = (rest, time.monotonic() + _CHARACTER_WAIT_SECONDS)

    def _flush_unfinished(self, due_by: float) -> None:
        # With no room, the rest of the character may be waiting unread in the pipe.
        if due_by != math.inf and not self.output.wait_for_room(0):
            return
        for source, (held, due) in list(self._unfinished.items()):
            if due <= due_by:
                del self._unfinished[source]
                self.output.append(source, held)

    def _describe_exit(self, status: int) -> dict[str, Any]:
        if self._timed_out:
            reason = "timed_out"
        elif status != 0 and self.group.ran_out_of_memory():
            reason = "out_of_memory"
        else:
            reason = "signalled" if status < 0 else "exited"
        return {"exit_code": 128 - status if status < 0 else status, "reason": reason}


def _wait_readable(descriptors: list[int], seconds: float) -> list[int]:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    milliseconds = None if seconds == math.inf else max(0, seconds * 1000)
    return [descriptor for descriptor, _ in poll.poll(milliseconds)]
