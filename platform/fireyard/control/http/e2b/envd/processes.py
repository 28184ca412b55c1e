"""envd's `process.Process` service: commands and terminals, identified by process id."""

import base64
import json
import signal
import time
from collections.abc import AsyncIterator
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import Base64Bytes

from fireyard.control.guest import commands
from fireyard.control.guest.client import Guest
from fireyard.control.guest.streams import Stream
from fireyard.control.history.command_log import CommandLog
from fireyard.control.http.e2b.common import connect
from fireyard.control.http.e2b.common.wire import Body, Json, invalid, translating
from fireyard.control.http.e2b.envd.dependencies import AStream, TheEnvdRequest
from fireyard.model.commands import CommandInfo, Exit, Gap, RunCommand, TerminalSize
from fireyard.model.errors import Code, GuestError, RateLimitError
from fireyard.model.fields import Label, Model
from fireyard.model.guest_protocol.call import parse_untrusted
from fireyard.model.guest_protocol.commands import CommandListRunning, CommandSelect, RunningCommand

router = APIRouter(prefix="/process.Process")

_KEEPALIVE: Json = {"event": {"keepalive": {}}}
# All the running commands' notes must fit in one of the agent's replies.
_NOTE_CHARACTERS = 4096
_INPUT_TIMEOUT_SECONDS = 60


class _Program(Body):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class _Terminal(Body):
    size: TerminalSize = TerminalSize()


class _Selector(Body):
    pid: int | None = None
    tag: Label | None = None


class _Input(Body):
    stdin: Base64Bytes = b""
    pty: Base64Bytes = b""


class Start(Body):
    """A request to start a process."""

    process: _Program
    pty: _Terminal | None = None
    tag: Label | None = None
    stdin: bool = True


class SelectProcess(Body):
    """A request about one process, selected by its process id or tag."""

    process: _Selector


class Update(SelectProcess):
    """A request to resize a process's terminal."""

    pty: _Terminal | None = None


class SendSignal(SelectProcess):
    """A request to signal a process."""

    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"]


class _Data(Body):
    input: _Input


class SendInput(SelectProcess, _Data):
    """A request to write to a process's stdin or terminal."""


class InputEvent(Body):
    """One message of a `StreamInput` request."""

    start: SelectProcess | None = None
    data: _Data | None = None
    keepalive: Body | None = None


class _Note(Model):
    config: _Program | None = None
    tag: str | None = None


@router.post("/Start")
async def start_process(
    http: Request, envd: TheEnvdRequest, stream: AStream, timeout_ms: connect.TimeoutMs = None
) -> Response:
    """Start a process and stream its events.

    The call's deadline is also the process's timeout. The process survives a client's
    disconnection.
    """
    body = await connect.read_message(http, Start)
    program = body.process
    with translating("process"):
        request = RunCommand(
            argv=[program.cmd, *program.args],
            env=program.envs,
            cwd=program.cwd or None,
            timeout=timeout_ms / 1000 if timeout_ms else None,
            stdin=body.stdin or body.pty is not None,
            pty=body.pty.size if body.pty else None,
        ).model_copy(update={"user": envd.user})
    log, note = envd.services.command_log, {"tag": body.tag, "config": _summary_of(program)}
    command = await log.start(stream.guest, envd.caller.id, request, None, stream, note)
    return connect.stream_response(stream, _events(log, stream, command, 0), _KEEPALIVE, timeout_ms)


@router.post("/Connect")
async def connect_to_process(
    http: Request, envd: TheEnvdRequest, stream: AStream, timeout_ms: connect.TimeoutMs = None
) -> Response:
    """Stream a running process's events. Earlier output is not sent."""
    command = await _select(stream.guest, await connect.read_message(http, SelectProcess))
    events = _events(envd.services.command_log, stream, command, command.written)
    return connect.stream_response(stream, events, _KEEPALIVE, timeout_ms)


@router.post("/List")
async def list_processes(envd: TheEnvdRequest) -> Json:
    """List the running processes that were started as commands."""
    running = await envd.guest.call(CommandListRunning())
    return {"processes": list(map(_describe, running.items))}


@router.post("/Update")
async def resize_terminal(envd: TheEnvdRequest, body: Update) -> Json:
    """Resize a process's terminal."""
    command = await _select(envd.guest, body)
    if body.pty:
        await commands.resize(envd.guest, command.id, body.pty.size)
    return {}


@router.post("/SendSignal")
async def signal_process(envd: TheEnvdRequest, body: SendSignal) -> Json:
    """Send SIGKILL or SIGTERM to a process."""
    command = await _select(envd.guest, body)
    is_kill = body.signal == "SIGNAL_SIGKILL"
    await commands.send_signal(envd.guest, command.id, "SIGKILL" if is_kill else "SIGTERM", None)
    return {}


@router.post("/SendInput")
async def send_input(envd: TheEnvdRequest, body: SendInput) -> Json:
    """Write to a process's stdin or terminal."""
    await _write(envd.guest, await _select(envd.guest, body), body.input)
    return {}


@router.post("/StreamInput")
async def stream_input(http: Request, stream: AStream) -> Response:
    """Write a stream of input to a process, in order."""
    command = None
    async for event in connect.read_messages(http, InputEvent):
        stream.require_authorised()
        if event.start:
            command = await _select(stream.guest, event.start)
        elif event.data:
            if command is None:
                raise invalid("data", "send `start` first")
            await _write(stream.guest, command, event.data.input)
    return Response(connect.frame({}) + connect.last_frame(), media_type=connect.STREAM_TYPE)


@router.post("/CloseStdin")
async def close_stdin(envd: TheEnvdRequest, body: SelectProcess) -> Json:
    """Close a process's stdin."""
    command = await _select(envd.guest, body)
    await commands.write_stdin(envd.guest, command.id, b"", close=True, idempotency_key=None)
    return {}


async def _select(guest: Guest, body: SelectProcess) -> RunningCommand:
    return await guest.call(CommandSelect(pid=body.process.pid, tag=body.process.tag))


async def _write(guest: Guest, command: CommandInfo, given: _Input) -> None:
    """Write input, and wait while the pipe is full, because E2B's clients do not retry."""
    deadline = time.monotonic() + _INPUT_TIMEOUT_SECONDS
    while True:
        try:
            return await commands.write_stdin(
                guest, command.id, given.stdin + given.pty, False, None
            )
        except RateLimitError:
            if time.monotonic() > deadline:
                raise


async def _events(
    log: CommandLog, stream: Stream, command: CommandInfo, offset: int
) -> AsyncIterator[Json | None]:
    yield {"event": {"start": {"pid": command.pid}}}
    async for _, item in log.follow(stream, command.id, offset):
        stream.is_resumable = False  # E2B's clients never resume a stream.
        match item:
            case commands.Chunk(source, data):
                output = {"pty" if command.pty else source: base64.b64encode(data).decode()}
                yield {"event": {"data": output}}
            case Gap():
                detail = f"{item.dropped_bytes} bytes of the command's output were dropped."
                raise GuestError(Code.STREAM_LOST, detail)
            case Exit(reason="timed_out"):
                raise TimeoutError
            case Exit():
                yield {"event": {"end": _end_event(item)}}
            case None:
                yield None


def _end_event(ending: Exit) -> Json:
    code, has_exited = ending.exit_code, ending.reason == "exited"
    status = f"exit status {code}"
    if ending.reason == "signalled" and code - 128 in signal.valid_signals():
        code, status = -1, f"signal: {signal.strsignal(code - 128)}".lower()
    elif ending.reason == "out_of_memory":
        status += ": out of memory"
    return {"exitCode": code, "exited": has_exited, "status": status} | (
        {"error": status} if code else {}
    )


def _summary_of(program: _Program) -> Json | None:
    for shown in (program, program.model_copy(update={"envs": {}})):
        if len(json.dumps(summary := shown.model_dump())) <= _NOTE_CHARACTERS:
            return summary
    return None


def _describe(command: RunningCommand) -> Json:
    note = parse_untrusted(_Note, command.note)
    config = note.config or _Program(cmd=command.command)
    described = {"pid": command.pid, "config": config.model_dump(exclude_none=True)}
    return described | ({"tag": note.tag} if note.tag else {})
