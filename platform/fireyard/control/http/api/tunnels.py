"""WebSocket routes that carry TCP connections between a client and a sandbox.

A connection's bytes travel as binary messages, and an empty message ends one direction. The
WebSocket closes normally once both directions have ended.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TypeVar
from urllib.parse import quote

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import BaseModel, ValidationError

from fireyard.control.builds.access import require_may_use
from fireyard.control.guest.streams import Stream
from fireyard.control.http.ports.tunnel import Listener, Tunnel
from fireyard.control.http.shared.auditing import audited_as
from fireyard.control.http.shared.dependencies import admit_websocket
from fireyard.control.runtime.background import until_first_ends
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.control.wiring import Services
from fireyard.model.errors import Code, FireyardError, InvalidRequestError
from fireyard.model.fields import describe_invalid
from fireyard.model.tunnels import Accept, Connect, Incoming, Listen
from fireyard.store.tenancy.keys import Caller

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}/tunnels")

Query = TypeVar("Query", bound=BaseModel)

_SERVER_ERROR = 1011


@router.websocket("/connect")
async def connect_tunnel(socket: WebSocket, sandbox_id: str) -> None:
    """Connect to a server in the sandbox."""
    caller, query = await admit_websocket(socket), _read_query(socket, Connect)
    async with _guest_stream(socket, caller, sandbox_id) as stream:
        address = str(query.address) if query.address else None
        tunnel = await Tunnel.open(stream, query.port, address)
        async with _accepted(socket):
            await _relay(socket, stream, tunnel)


@router.websocket("/listen")
async def listen_for_tunnels(socket: WebSocket, sandbox_id: str) -> None:
    """Listen on a port in the sandbox, and send an `Incoming` message for each connection."""
    caller, query = await admit_websocket(socket), _read_query(socket, Listen)
    database = socket.app.state.services.database

    async def announce() -> None:
        while True:
            await socket.send_text(Incoming(connection=await listener.accept()).model_dump_json())

    async def wait_for_close() -> None:
        while (await socket.receive())["type"] != "websocket.disconnect":
            pass

    async with _guest_stream(socket, caller, sandbox_id) as stream:
        # This lets the sandbox reach a server whatever its network policy says.
        path, body = quote(socket.scope["path"]), query.model_dump_json()
        async with audited_as(database, caller, "listen_for_tunnels", path, body):
            listener = await Listener.open(stream, str(query.address), query.port)
        async with _accepted(socket):
            await until_first_ends(announce(), wait_for_close(), stream.raise_when_revoked())


@router.websocket("/accept")
async def accept_tunnel(socket: WebSocket, sandbox_id: str) -> None:
    """Take over a connection that `/listen` has announced."""
    caller, query = await admit_websocket(socket), _read_query(socket, Accept)
    async with _guest_stream(socket, caller, sandbox_id) as stream, _accepted(socket):
        await _relay(socket, stream, Tunnel.adopt(stream, query.connection))


def _read_query(socket: WebSocket, kind: type[Query]) -> Query:
    try:
        return kind.model_validate(dict(socket.query_params))
    except ValidationError as error:
        field, detail = describe_invalid(error.errors()[0]["loc"], error.errors()[0]["msg"])
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, field) from None


@asynccontextmanager
async def _guest_stream(
    socket: WebSocket, caller: Caller, sandbox_id: str
) -> AsyncIterator[Stream]:
    services: Services = socket.app.state.services
    sandbox = await find_sandbox(services.database, caller, sandbox_id)
    await require_may_use(services.database, caller, sandbox)
    async with services.streams.open(await services.guests.reach(sandbox), caller) as stream:
        yield stream


@asynccontextmanager
async def _accepted(socket: WebSocket) -> AsyncIterator[None]:
    """Finish the handshake. From then on, an error is reported by its code in the close frame."""
    # Starlette raises RuntimeError for a send after the client has closed.
    with suppress(WebSocketDisconnect, OSError, RuntimeError):
        await socket.accept()
        try:
            yield
        except FireyardError as error:
            await socket.close(_SERVER_ERROR, error.code)
        else:
            await socket.close()


async def _relay(socket: WebSocket, stream: Stream, tunnel: Tunnel) -> None:
    has_client_ended = asyncio.Event()

    async def to_guest() -> None:
        while (message := await socket.receive())["type"] != "websocket.disconnect":
            if (data := message.get("bytes")) is None:
                raise InvalidRequestError(Code.INVALID_REQUEST, "Send only binary messages.")
            if data:
                await tunnel.write(data)
            else:
                await tunnel.end_input()
                has_client_ended.set()

    async def to_client() -> None:
        while data := await tunnel.read():
            await socket.send_bytes(data)
        await socket.send_bytes(b"")
        await has_client_ended.wait()

    await until_first_ends(to_guest(), to_client(), stream.raise_when_revoked())
