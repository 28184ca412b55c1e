"""Commands in a sandbox: their input, their signals, and their stream of events."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import TypedDict

from fireyard.client.events import ACCEPT_EVENTS, read_events
from fireyard.client.transport import Backoff, Call, Transport, segment
from fireyard.model import limits
from fireyard.model.commands import (
    CommandEvent,
    CommandInfo,
    CommandResult,
    Exit,
    Gap,
    Output,
    OutputBuffer,
    SignalName,
)
from fireyard.model.errors import (
    Code,
    FireyardError,
    RateLimitError,
    TooLargeError,
    UnavailableError,
)

_EVENT_TYPES: dict[str, type[CommandEvent]] = {
    "start": CommandInfo,
    "stdout": Output,
    "stderr": Output,
    "gap": Gap,
    "exit": Exit,
}


class CommandOptions(TypedDict, total=False):
    """How to run a command."""

    env: Mapping[str, str]
    """Variables to add to the sandbox's environment for this command."""
    cwd: str | None
    """The working directory. The default is the template's WORKDIR, or the user's home."""
    user: str | None
    """The user to run as, such as `root`. The default is the template's user."""
    timeout: float | None
    """Seconds until the command and all its processes are killed. The default is no limit."""
    stdin: str | bool
    """The command's whole input, or True to keep stdin open for `Command.write`."""
    pty: Mapping[str, int] | None
    """Run on a terminal of this size, such as `{"cols": 80, "rows": 24}`."""
    keep_awake: bool
    """Count the sandbox as active while the command runs, even with no client attached."""


class AsyncCommand:
    """A command in a sandbox, from `Sandbox.start` or `Sandbox.command`.

    The command keeps running if this object is discarded. A method raises `NotFoundError` if the
    sandbox has forgotten the command, which happens some time after the command ends.
    """

    def __init__(self, transport: Transport, commands_path: str, command_id: str) -> None:
        self.id = command_id
        """The command's id, with which any process can attach to the command."""
        self._transport = transport
        self._commands_path = commands_path
        self._path = f"{commands_path}/{segment(command_id)}"

    async def info(self) -> CommandInfo:
        """Return the command's description, which includes its exit once the command has ended."""
        return await self._transport.fetch(CommandInfo, Call("GET", self._path))

    def events(self, offset: int = 0) -> AsyncGenerator[CommandEvent, None]:
        """Attach to the command, and yield a `CommandInfo`, each `Output`, and then an `Exit`.

        `offset` is the byte of output to start from. A `Gap` stands for output that was dropped
        while no client was attached. A lost connection is resumed without losing or repeating an
        event.

        Raises `GuestError` (`command_lost`) if the sandbox was rolled back or its agent restarted.
        """
        return follow(self._transport, self._commands_path, _attach(self._path, str(offset)))

    async def wait(self) -> CommandResult:
        """Wait for the command to end, and return its exit code and output.

        While no client is attached, the sandbox keeps only the newest 1 MiB of output. The result's
        `dropped_bytes` says how much is missing.

        Raises `TooLargeError`, and kills the command, if the output passes 8 MiB.
        """
        return await gather(self._transport, self._commands_path, self.events())

    async def write(self, data: str | bytes) -> None:
        """Send `data` to the command's stdin, and wait for as long as the command takes to read it.

        Raises `ConflictError` (`stdin_closed`) unless the command was started with `stdin=True` and
        its stdin is still open.
        """
        raw = data.encode() if isinstance(data, str) else data
        for start in range(0, len(raw), limits.BODY_BYTES):
            await self._send_input(raw[start : start + limits.BODY_BYTES], close=False)

    async def close_stdin(self) -> None:
        """Close the command's stdin. On a terminal, this types Ctrl-D."""
        await self._send_input(b"", close=True)

    async def kill(self, signal: SignalName = "SIGKILL", *, wake: bool = True) -> None:
        """Send a signal, such as `"SIGTERM"`, to the command and every process that it started.

        If `wake` is false and the sandbox is asleep, raise `ConflictError` (`sandbox_asleep`).
        """
        body = {"signal": signal} if wake else {"signal": signal, "wake": False}
        await self._transport.send(Call("POST", f"{self._path}/signal", json=body))

    async def resize(self, cols: int, rows: int) -> None:
        """Change the size of the command's terminal.

        Raises `ConflictError` (`no_terminal`) if the command was started without `pty`.
        """
        size = {"cols": cols, "rows": rows}
        await self._transport.send(Call("POST", f"{self._path}/resize", json=size))

    async def _send_input(self, data: bytes, close: bool) -> None:
        call = Call("POST", f"{self._path}/stdin", {"close": close}, content=lambda: data)
        while True:
            try:
                await self._transport.send(call)
                return
            except RateLimitError as error:
                if error.code != Code.STDIN_FULL:
                    raise


async def follow(
    transport: Transport, commands_path: str, call: Call
) -> AsyncGenerator[CommandEvent, None]:
    """Yield each of a command's events once, and attach again whenever the connection is lost."""
    command_path = None
    backoff = Backoff(transport.retry_seconds)
    while True:
        has_connected = False
        try:
            async with transport.open(call) as response:
                has_connected = True
                async for sent in read_events(response):
                    if sent.event not in _EVENT_TYPES or (sent.event == "start" and command_path):
                        continue
                    event = _EVENT_TYPES[sent.event].model_validate_json(sent.data)
                    if isinstance(event, CommandInfo):
                        command_path = f"{commands_path}/{segment(event.id)}"
                    call = _attach(str(command_path), sent.id)
                    yield event
                    if isinstance(event, Exit):
                        return
            raise transport.lost("the stream ended before the command did")
        except UnavailableError as error:
            if not has_connected:
                raise  # `open` has already retried until its own deadline.
            if error.code == Code.UNREACHABLE and command_path:
                backoff = Backoff(transport.retry_seconds)
            await backoff.wait_or_raise(error)


async def gather(
    transport: Transport,
    commands_path: str,
    events: AsyncGenerator[CommandEvent, None],
    max_output_bytes: int | None = None,
    stdin: bytes | None = None,
    kill_on_cancel: bool = False,
) -> CommandResult:
    """Collect a command's events into a result. Kill the command if its output is too large."""
    buffer = OutputBuffer("", max_output_bytes)
    command = feeding = None
    try:
        async with aclosing(events):
            async for event in events:
                match event:
                    case CommandInfo():
                        buffer.command_id = event.id
                        command = AsyncCommand(transport, commands_path, event.id)
                        if stdin is not None:
                            feeding = asyncio.create_task(_feed(command, stdin))
                    case Gap():
                        buffer.dropped_bytes += event.dropped_bytes
                    case Output():
                        buffer.add(event.source, event.data)
                    case Exit():
                        if feeding:
                            await feeding
                        return buffer.result(event)
    except (TooLargeError, asyncio.CancelledError) as error:
        if command and (kill_on_cancel or isinstance(error, TooLargeError)):
            await asyncio.shield(_kill_quietly(command))
        raise
    finally:
        if feeding:
            feeding.cancel()
    raise AssertionError("`follow` ends with an exit or an error")


async def _feed(command: AsyncCommand, data: bytes) -> None:
    try:
        await command.write(data)
        await command.close_stdin()
    except FireyardError as error:
        if error.code != Code.STDIN_CLOSED:  # The command must not take part of its input for all.
            await _kill_quietly(command)
            raise


async def _kill_quietly(command: AsyncCommand) -> None:
    with suppress(FireyardError):  # The caller is about to get the error that matters.
        await command.kill()


def _attach(command_path: str, last_event_id: str) -> Call:
    headers = ACCEPT_EVENTS | {"Last-Event-ID": last_event_id}
    return Call("GET", f"{command_path}/events", headers=headers)
