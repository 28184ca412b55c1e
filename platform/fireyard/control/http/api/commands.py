"""Routes that run and control commands in a sandbox."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Path, Query, Request, Response

from fireyard.control.guest import commands
from fireyard.control.guest.streams import Stream
from fireyard.control.history.command_log import CommandLog
from fireyard.control.http.api.server_sent_events import (
    DOCUMENTED_EVENTS,
    EVENT_STREAM,
    event,
    event_response,
)
from fireyard.control.http.shared.dependencies import (
    AStream,
    IdempotencyKey,
    TheCaller,
    TheGuest,
    TheSandbox,
    TheServices,
)
from fireyard.control.http.shared.queries import RAW_BODY, QueryString
from fireyard.model.commands import (
    CommandInfo,
    CommandResult,
    Exit,
    Gap,
    Output,
    RunCommand,
    SendSignal,
    TerminalSize,
)
from fireyard.model.fields import Page
from fireyard.store.lifecycle import activity

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}/commands", tags=["commands"])

CommandId = Annotated[str, Path(max_length=64)]


class StdinQuery(QueryString):
    """Whether to close stdin after the write."""

    close: bool = False


@router.post(
    "",
    response_model=CommandResult,
    responses={
        200: DOCUMENTED_EVENTS,
        202: {"model": CommandInfo, "description": "Started in the background"},
    },
)
async def run_command(
    http: Request,
    services: TheServices,
    caller: TheCaller,
    stream: AStream,
    request: RunCommand,
    idempotency_key: IdempotencyKey = None,
) -> CommandResult | Response:
    """Run a command.

    By default the request waits for the result. With `Accept: text/event-stream`, the response
    streams the output as events. With `background`, the response is 202 once the command has
    started.
    """
    reader = None if request.background else stream
    if request.keep_awake:
        await activity.note(services.database, stream.guest.sandbox.id, keeps_awake=True)
    log = services.command_log
    command = await log.start(stream.guest, caller.id, request, idempotency_key, reader)
    if request.background:
        return Response(command.model_dump_json(), 202, media_type="application/json")
    if EVENT_STREAM in http.headers.get("accept", ""):
        return event_response(stream.wait_seconds, _events(log, stream, command, offset=0))
    events = log.follow(stream, command.id, offset=0)
    return await commands.collect(
        stream, command.id, events, request.max_output_bytes, http.is_disconnected
    )


@router.get("")
async def list_commands(services: TheServices, guest: TheGuest) -> Page[CommandInfo]:
    """List running and recently finished commands, oldest first."""
    listed = await commands.list_all(guest)
    await services.command_log.note_ends(guest, listed.items)
    return listed


@router.get("/{command_id}")
async def show_command(
    services: TheServices, guest: TheGuest, command_id: CommandId
) -> CommandInfo:
    """Get a command's status."""
    command = await commands.describe(guest, command_id)
    await services.command_log.note_ends(guest, [command])
    return command


@router.get("/{command_id}/events", response_class=Response, responses={200: DOCUMENTED_EVENTS})
async def attach_to_command(
    services: TheServices,
    stream: AStream,
    command_id: CommandId,
    offset: Annotated[int, Header(alias="Last-Event-ID", ge=0, lt=2**63)] = 0,
) -> Response:
    """Stream a command's output as events. Send `Last-Event-ID` to resume a stream."""
    command = await commands.describe(stream.guest, command_id)
    return event_response(
        stream.wait_seconds, _events(services.command_log, stream, command, offset)
    )


@router.post("/{command_id}/stdin", status_code=204, openapi_extra=RAW_BODY)
async def write_stdin(
    http: Request,
    guest: TheGuest,
    command_id: CommandId,
    query: Annotated[StdinQuery, Query()],
    idempotency_key: IdempotencyKey = None,
) -> None:
    """Write the request body to a command's stdin. Set `close` to close stdin afterwards."""
    await commands.write_stdin(guest, command_id, await http.body(), query.close, idempotency_key)


@router.post("/{command_id}/signal", status_code=204)
async def signal_command(
    services: TheServices,
    sandbox: TheSandbox,
    command_id: CommandId,
    request: SendSignal,
    idempotency_key: IdempotencyKey = None,
) -> None:
    """Send a signal to every process of a command, including those that outlived the command."""
    guest = await services.guests.reach(sandbox, may_wake=request.wake)
    await commands.send_signal(guest, command_id, request.signal, idempotency_key, request.wake)


@router.post("/{command_id}/resize", status_code=204)
async def resize_terminal(guest: TheGuest, command_id: CommandId, size: TerminalSize) -> None:
    """Resize a command's terminal."""
    await commands.resize(guest, command_id, size)


async def _events(
    log: CommandLog, stream: Stream, command: CommandInfo, offset: int
) -> AsyncIterator[bytes]:
    yield event("start", command, offset)
    async for following, item in log.follow(stream, command.id, offset):
        match item:
            case commands.Chunk(source, data):
                yield event(source, Output.of(source, data), following)
            case Gap():
                yield event("gap", item, following)
            case Exit():
                yield event("exit", item, following)
