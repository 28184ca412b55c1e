"""The `command.*` calls, and the table of commands that they act on."""

import shlex
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .accounts import find_account
from .cgroups import CommandGroup
from .command import Command
from .errors import CallError
from .framing import Message
from .freezer import FREEZER
from .output import OutputLog
from .spawn import shell_argv, spawn
from .streams import Streams
from .summary import Summary
from .unread_ends import UnreadEnds

_COMMAND_CHARACTERS = 256


@dataclass(frozen=True)
class _Reader:
    output: OutputLog
    stream: str
    on_close: Callable[[], None]

    def close(self) -> None:
        self.output.detach(self.stream)
        self.on_close()


class Commands:
    """The running and recently finished commands."""

    def __init__(self, streams: Streams) -> None:
        self.unread_ends = UnreadEnds()
        self._streams = streams
        self._commands: dict[str, Command] = {}
        self._fingerprints: dict[str, str] = {}
        self._keeping_awake: list[CommandGroup] = []
        self._starting = threading.Lock()

    def start(
        self,
        *,
        command_id: str,
        fingerprint: str,
        program: str | list[str],
        user: str,
        cwd: str | None,
        env: dict[str, str],
        timeout: float | None,
        stdin: str,
        pty: dict[str, int] | None,
        limits: dict[str, int],
        keep_awake: bool = False,
        note: dict[str, Any] | None = None,
        stream: str | None = None,
        lease_seconds: float = 0,
        data: bytes = b"",
    ) -> dict[str, Any]:
        """Start a command, unless this id was started before. `stream` reads from byte 0."""
        with FREEZER.thawed(), self._starting:
            if command := self._commands.get(command_id):
                if self._fingerprints[command_id] != fingerprint:
                    detail = "This Idempotency-Key was already used for a different command."
                    raise CallError("idempotency_key_reused", detail, "Idempotency-Key")
                return command.describe()
            self._make_room(limits)
            account = find_account(user)
            try:
                group = CommandGroup(command_id)
            except FileExistsError:
                raise CallError(
                    "command_lost", "The sandbox's agent restarted while this command ran."
                ) from None
            try:
                process = spawn(
                    shell_argv(program) if isinstance(program, str) else program,
                    account,
                    cwd=cwd,
                    env=env,
                    group=group,
                    open_input=stdin != "none",
                    terminal=pty,
                )
            except (CallError, OSError):
                group.remove_if_empty()
                raise
            output = OutputLog(limits["retained_output_bytes"])
            if stream:
                self._attach(command_id, output, stream, 0, lease_seconds)
            text = program if isinstance(program, str) else shlex.join(program)
            info = {
                "id": command_id,
                "command": text[:_COMMAND_CHARACTERS],
                "user": user,
                "pty": pty is not None,
            }
            whole_input = data if stdin == "given" else None
            summary = Summary(limits.get("summary_bytes", 0), env)  # Release 0.1.0 sends none.
            command = Command(
                info, process, group, output, summary, timeout, whole_input, self.unread_ends.add
            )
            command.note = note or {}
            self._commands[command_id] = command
            self._fingerprints[command_id] = fingerprint
            if keep_awake:
                self._keeping_awake.append(command.group)
        return command.describe()

    def read(
        self, *, command_id: str, stream: str, lease_seconds: float, offset: int, wait: float
    ) -> Message:
        """Acknowledge everything before `offset`, and return what follows."""
        command = self._find(command_id)
        if offset > command.output.end:
            detail = f"The command has written only {command.output.end} bytes."
            raise CallError("invalid_request", detail, "Last-Event-ID")
        self._attach(command_id, command.output, stream, offset, lease_seconds)
        excerpt = command.output.read(stream, offset, wait)
        if excerpt.is_last:
            command.is_exit_read = True
            self._streams.close(stream)
        header = {
            "offset": excerpt.offset,
            "chunks": [(source, len(data)) for source, data in excerpt.chunks],
            "exit": command.exit if excerpt.is_last else None,
        }
        return Message(header, b"".join(data for _, data in excerpt.chunks))

    def warm_up(
        self, *, command_id: str, user: str, cwd: str | None, timeout: float, limits: dict[str, int]
    ) -> None:
        """Run a trivial command, to load everything that a real command needs into memory.

        The command goes in a separate table, so no client can see it, however long it takes.
        """
        hidden = Commands(self._streams)
        hidden.start(
            command_id=command_id,
            fingerprint="",
            program="echo",
            user=user,
            cwd=cwd,
            env={},
            timeout=timeout,
            stdin="none",
            pty=None,
            limits=limits,
        )
        offset, ending = 0, None
        while ending is None:
            reply = hidden.read(
                command_id=command_id,
                stream=command_id,
                lease_seconds=timeout,
                offset=offset,
                wait=timeout,
            )
            offset, ending = reply.header["offset"] + len(reply.data), reply.header["exit"]

    def describe(self, *, command_id: str) -> dict[str, Any]:
        """Return a command's status."""
        return self._find(command_id).describe()

    def summarise(self, *, command_id: str, hidden_names: list[str]) -> dict[str, Any]:
        """Return the start and the end of a command's output."""
        return {"text": self._find(command_id).summary.text(hidden_names)}

    def list_all(self) -> dict[str, Any]:
        """List running and recently finished commands."""
        return {"items": [command.describe() for command in list(self._commands.values())]}

    def list_running(self) -> dict[str, Any]:
        """List running commands, each with its note and the length of its output so far."""
        return {
            "items": [
                command.describe() | {"note": command.note, "written": command.output.end}
                for command in list(self._commands.values())
                if command.exit is None
            ]
        }

    def select(self, *, pid: int | None, tag: str | None) -> dict[str, Any]:
        """Find a running command by its process id, or by the `tag` in its note."""
        for command in self.list_running()["items"]:
            if command["pid"] == pid or (tag and command["note"].get("tag") == tag):
                return dict(command)
        raise CallError("command_not_found", f"No command is running as {pid or tag}.")

    def is_keeping_awake(self) -> dict[str, Any]:
        """Report whether a `keep_awake` command, or any process that it left, is running."""
        with self._starting:
            self._keeping_awake = [group for group in self._keeping_awake if group.is_populated()]
            return {"is_keeping_awake": bool(self._keeping_awake)}

    def write_input(self, *, command_id: str, close: bool, wait: float, data: bytes = b"") -> None:
        """Write to a command's stdin, and optionally close it."""
        self._find(command_id).write_input(data, close, wait)

    def send_signal(self, *, command_id: str, name: str) -> None:
        """Send a signal to every process of a command."""
        self._find(command_id).group.send(signal.Signals[name])

    def resize(self, *, command_id: str, cols: int, rows: int) -> None:
        """Resize a command's terminal."""
        self._find(command_id).resize(cols, rows)

    def forget_finished(self) -> None:
        """Drop every finished command that has no reader and no live process."""
        with self._starting:
            self._forget_beyond(count=0, output_bytes=0)

    def _find(self, command_id: str) -> Command:
        if command := self._commands.get(command_id):
            return command
        raise CallError("command_not_found", f"The sandbox has no command {command_id}.")

    def _attach(
        self, command_id: str, output: OutputLog, stream: str, offset: int, lease_seconds: float
    ) -> None:
        def on_close() -> None:
            if command := self._commands.get(command_id):
                command.report_if_unread()

        is_new = stream not in output.readers
        output.attach(stream, offset)
        if is_new:  # A client has reattached, so lingering readers are no longer needed.
            for reader in filter(self._streams.is_lingering, output.readers):
                self._streams.close(reader)
        self._streams.open(stream, _Reader(output, stream, on_close), lease_seconds)

    def _make_room(self, limits: dict[str, int]) -> None:
        running = sum(command.exit is None for command in self._commands.values())
        if running >= limits["running_commands"]:
            detail = f"The sandbox already runs {running} commands, the limit. End one first."
            raise CallError("too_many_commands", detail)
        self._forget_beyond(limits["finished_commands"], limits["finished_output_bytes"])

    def _forget_beyond(self, count: int, output_bytes: int) -> None:
        """Keep the commands that finished last, and any that has a reader or a live process."""
        by_end = sorted(self._commands.items(), key=lambda item: item[1].ended_at)
        for command_id, command in reversed(by_end):
            if command.exit is None:
                continue
            count -= 1
            output_bytes -= command.output.held_bytes
            if count >= 0 and output_bytes >= 0:
                continue
            if not command.output.readers and not command.group.is_populated():
                command.group.remove_if_empty()
                del self._commands[command_id], self._fingerprints[command_id]
