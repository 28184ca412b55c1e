"""A WebSocket's unfinished message counts against its tenant's budget."""

import asyncio
from contextlib import suppress

import uvicorn
import uvloop
from uvicorn.lifespan.off import LifespanOff
from wsproto import ConnectionType, WSConnection, events

from fireyard.control.http.shared.request_tracking import TrackRequests
from fireyard.control.runtime.admission import current_request
from fireyard.model import limits
from fireyard.serving.budgets import Budgets
from fireyard.serving.process import configure_server, listen
from harness.raw_http import RawConnection
from harness.waiting import until


async def count_bytes(scope, receive, send):
    """The path names the tenant."""
    current_request().charge_to(scope["path"])
    await receive()
    await send({"type": "websocket.accept"})
    while message := (await receive()).get("bytes"):
        await send({"type": "websocket.send", "text": str(len(message))})


async def open_socket(url, tenant):
    connection, protocol = await RawConnection.open(url), WSConnection(ConnectionType.CLIENT)
    connection.writer.write(protocol.send(events.Request("control", tenant)))
    protocol.receive_data(await connection.reader.readuntil(b"\r\n\r\n"))
    assert isinstance(next(protocol.events()), events.AcceptConnection)

    def send(size, is_finished):
        message = events.BytesMessage(bytes(size), message_finished=is_finished)
        connection.writer.write(protocol.send(message))

    return connection, send


async def overfill_one_budget():
    budgets, listener = Budgets(3600, tenant_bytes=3 * limits.MIB), listen("127.0.0.1", 0)
    server = uvicorn.Server(configure_server(TrackRequests(count_bytes), budgets))
    server.lifespan = LifespanOff(server.config)
    await server.startup([listener])
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    first, second, other = [await open_socket(url, path) for path in ("/noisy", "/noisy", "/quiet")]
    first[1](2 * limits.MIB, is_finished=False)
    await until(lambda: budgets.used_by("/noisy") > 2 * limits.MIB)

    second[1](2 * limits.MIB, is_finished=False)
    other[1](2 * limits.MIB, is_finished=True)

    assert await second[0].read_until_closed() == b""
    first[1](1, is_finished=True)
    assert await first[0].reader.readuntil(b"2097153")
    assert await other[0].reader.readuntil(b"2097152")
    for connection, _ in (first, second, other):
        with suppress(ConnectionError):
            connection.writer.close()
    await until(lambda: budgets.used_by("/noisy") == budgets.used_by("/quiet") == 0)
    server.servers[0].close()
    await asyncio.gather(*server.server_state.tasks)


def test_the_message_that_passes_a_tenants_budget_closes_only_its_own_socket():
    uvloop.run(overfill_one_budget())
