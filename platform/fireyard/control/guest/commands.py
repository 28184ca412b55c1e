"""Running commands in a sandbox, and following their output."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from fireyard.control.guest.client import Guest
from fireyard.control.guest.streams import Stream
from fireyard.guest.framing import WINDOW_BYTES
from fireyard.model.commands import (
    AGENT_LIMITS,
    CommandInfo,
    CommandResult,
    Exit,
    Gap,
    OutputBuffer,
    RunCommand,
    SignalName,
    TerminalSize,
)
from fireyard.model.errors import (
    Code,
    ConflictError,
    GuestError,
    InvalidRequestError,
    NotFoundError,
    RateLimitError,
    TooLargeError,
)
from fireyard.model.fields import Page, fingerprint
from fireyard.model.guest_protocol.call import invalid_reply
from fireyard.model.guest_protocol.commands import (
    CommandDescribe,
    CommandInput,
    CommandIsKeepingAwake,
    CommandList,
    CommandRead,
    CommandResize,
    CommandSignal,
    CommandStart,
)
from fireyard.model.ids import derived_id, new_id

_DRIVE = "/.fireyard"
DRIVE_PYTHON = (
    *(f"{_DRIVE}/busybox", "env", "-i"),
    *(f"{_DRIVE}/lib/ld-linux-x86-64.so.2", "--library-path", f"{_DRIVE}/lib"),
    *(f"{_DRIVE}/bin/python", "-I", "-S", "-X", "utf8"),
)
"""Starts the Python on the agent's drive, without the image's environment variables."""

_STDIN_WAIT_SECONDS = 5


@dataclass(frozen=True)
class Chunk:
    """A piece of a command's output."""

    source: Literal["stdout", "stderr"]
    data: bytes


Event = tuple[int, Chunk | Gap | Exit | None]
"""What a command did, with the offset that follows. None means that a wait ended with no output."""


async def start(
    guest: Guest,
    request: RunCommand,
    placeholders: dict[str, str],
    idempotency_key: str | None,
    reader: Stream | None = None,
) -> CommandInfo:
    """Start one of the platform's own commands, which is not logged."""
    return await guest.call(describe_start(guest, request, placeholders, idempotency_key, reader))


def describe_start(
    guest: Guest,
    request: RunCommand,
    placeholders: dict[str, str],
    idempotency_key: str | None,
    reader: Stream | None,
    note: dict[str, Any] | None = None,
) -> CommandStart:
    """Return the call that starts a command. A `reader` is attached before the command writes."""
    stdin = request.stdin
    if reader:
        reader.is_held_by_agent = True
    return CommandStart(
        command_id=derived_id(guest.sandbox.id, idempotency_key) if idempotency_key else new_id(),
        fingerprint=fingerprint(request),
        program=request.argv or request.command or "",
        user=guest.user_or_default(request.user),
        cwd=guest.locate(request.cwd) if request.cwd else guest.sandbox.release.workdir,
        env=(guest.sandbox.release.env or {}) | placeholders | guest.sandbox.env | request.env,
        timeout=request.timeout,
        stdin="given" if isinstance(stdin, str) else "open" if stdin else "none",
        pty=request.pty.model_dump() if request.pty else None,
        limits=AGENT_LIMITS,
        keep_awake=request.keep_awake,
        stream=reader.id if reader else None,
        lease_seconds=reader.lease_seconds if reader else 0,
        note=note,
        data=stdin.encode() if isinstance(stdin, str) else b"",
    )


async def follow(stream: Stream, command_id: str, offset: int) -> AsyncIterator[Event]:
    """Yield the command's events from `offset`. The last is the exit, unless an error is raised."""
    stream.is_held_by_agent = stream.is_resumable = True
    while True:
        stream.require_authorised()
        try:
            excerpt = await stream.guest.call_if_awake(
                CommandRead(
                    command_id=command_id,
                    stream=stream.id,
                    lease_seconds=stream.lease_seconds,
                    offset=offset,
                    wait=stream.wait_seconds,
                )
            )
        except NotFoundError as error:
            if error.code != Code.COMMAND_NOT_FOUND:
                raise
            detail = "The sandbox's agent restarted while this command ran."
            raise GuestError(Code.COMMAND_LOST, detail) from error
        if excerpt is None:
            yield offset, None
            continue
        if excerpt.offset < offset or sum(size for _, size in excerpt.chunks) != len(excerpt.data):
            raise invalid_reply()
        if excerpt.offset > offset:
            yield excerpt.offset, Gap(dropped_bytes=excerpt.offset - offset)
        offset = excerpt.offset
        for source, size in excerpt.chunks:
            start_at, offset = offset - excerpt.offset, offset + size
            yield offset, Chunk(source, excerpt.data[start_at : start_at + size])
        if excerpt.exit:
            stream.is_held_by_agent = False
            yield offset, excerpt.exit
            return
        if not excerpt.chunks:
            yield offset, None


async def collect(
    stream: Stream,
    command_id: str,
    events: AsyncIterator[Event],
    max_bytes: int | None,
    has_client_left: Callable[[], Awaitable[bool]],
) -> CommandResult:
    """Wait for the command and gather its output. The command outlives a disconnected client."""
    buffer = OutputBuffer(command_id, max_bytes)
    try:
        async for _, event in events:
            match event:
                case Exit():
                    return buffer.result(event)
                case Gap():
                    buffer.dropped_bytes += event.dropped_bytes
                case Chunk(source, data):
                    buffer.add(source, data)
            if await has_client_left():
                break
    except TooLargeError:
        await send_signal(stream.guest, command_id, "SIGKILL", idempotency_key=None)
        raise
    raise InvalidRequestError(Code.INVALID_REQUEST, "The client disconnected.")


async def describe(guest: Guest, command_id: str) -> CommandInfo:
    """Return the status of a running or recently finished command."""
    return await guest.call(CommandDescribe(command_id=command_id))


async def list_all(guest: Guest) -> Page[CommandInfo]:
    """List the user's commands. The platform's own, such as tree copies, are left out."""
    page = await guest.call(CommandList())
    items = [item for item in page.items if not item.command.startswith(" ".join(DRIVE_PYTHON))]
    return Page(items=items, next_cursor=None)


async def is_keeping_awake(guest: Guest) -> bool:
    """Return whether any process of a `keep_awake` command is still running."""
    reply = await guest.call_if_awake(CommandIsKeepingAwake())
    return reply is not None and reply.is_keeping_awake


async def write_stdin(
    guest: Guest, command_id: str, data: bytes, close: bool, idempotency_key: str | None
) -> None:
    """Write to a command's stdin. Raise `RateLimitError` if the command is not reading."""
    await guest.call_once(
        CommandInput(command_id=command_id, close=close, wait=_STDIN_WAIT_SECONDS, data=data),
        idempotency_key,
    )


async def feed(stream: Stream, command_id: str, parts: AsyncIterator[bytes]) -> None:
    """Write `parts` to a command's input and close it. Stops early if the command has ended."""

    async def write(data: bytes, close: bool) -> None:
        while True:
            stream.require_authorised()
            with suppress(RateLimitError):  # The command has not yet read the previous window.
                return await write_stdin(stream.guest, command_id, data, close, None)

    try:
        async for part in parts:
            for start in range(0, len(part), WINDOW_BYTES):
                await write(part[start : start + WINDOW_BYTES], close=False)
        await write(b"", close=True)
    except ConflictError as error:
        if error.code != Code.STDIN_CLOSED:  # The command's output says why it ended.
            raise


async def send_signal(
    guest: Guest,
    command_id: str,
    name: SignalName,
    idempotency_key: str | None,
    may_wake: bool = True,
) -> None:
    """Send a signal to every process of a command."""
    await guest.call_once(
        CommandSignal(command_id=command_id, name=name), idempotency_key, may_wake
    )


async def resize(guest: Guest, command_id: str, size: TerminalSize) -> None:
    """Resize a command's terminal."""
    await guest.call(CommandResize(command_id=command_id, cols=size.cols, rows=size.rows))
