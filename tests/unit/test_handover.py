"""Two servers pass a connection back and forth, with and without TLS, and lose no byte."""

import asyncio
import hashlib
import json
import random
import ssl
from contextlib import asynccontextmanager

import aiohttp
import pytest
import uvloop
from starlette.requests import Request
from starlette.responses import Response
from uvicorn.lifespan.off import LifespanOff

from fireyard.control.data_plane.bulk import is_bulk
from fireyard.model.limits import MIB
from fireyard.serving.budgets import Budgets
from fireyard.serving.handover import Link
from fireyard.serving.process import Server, configure_server, listen
from harness.waiting import until
from infra.private_certificate import issue_private_certificate

FILE, API = "/v1/sandboxes/x/files?path=a", "/v1/sandboxes/x"
CONTENT = random.Random(1).randbytes(3 * MIB)


def application(name):
    async def answer(scope, receive, send):
        facts = json.dumps([name, scope["scheme"], scope["client"], scope["server"]])
        if scope["type"] == "websocket":
            await receive()
            await send({"type": "websocket.accept"})
            await send({"type": "websocket.send", "text": facts})
            await receive()
        else:
            body = await Request(scope, receive).body()
            await Response(body[::-1], headers={"facts": facts})(scope, receive, send)

    return answer


@asynccontextmanager
async def two_servers(tls):
    listener, (to_data, to_api) = listen("127.0.0.1", 0), map(Link, Link.new_pair())
    servers = []
    for name, link, listeners in (("api", to_data, {listener: tls}), ("data", to_api, {})):

        def route(head, name=name, link=link):
            return link if is_bulk(head) == (name == "api") else None

        config = configure_server(application(name), Budgets(3600), route)
        servers.append(server := Server(config, listeners))
        server.lifespan = LifespanOff(config)
        await server.startup([])
        link.listen(server.adopt, print, print)
    yield listener.getsockname()[1]
    await until(lambda: not any(server.server_state.connections for server in servers))
    servers[0].servers[0].close()
    to_data.close()
    to_api.close()


@pytest.fixture(params=["", "s"], ids=["plain", "tls"])
def security(request, tmp_path):
    """The suffix of the URL's scheme, and the server's and the client's TLS settings."""
    if not request.param:
        return "", None, True
    issued, server = (
        issue_private_certificate("localhost", "CA"),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    (tmp_path / "pem").write_text(issued.certificate + issued.private_key)
    server.load_cert_chain(tmp_path / "pem")
    return "s", server, ssl.create_default_context(cadata=issued.ca_certificate)


def test_a_connection_follows_its_requests_and_keeps_its_addresses(security):
    suffix, server_tls, client_tls = security

    async def run():
        connector = aiohttp.TCPConnector(ssl=client_tls)
        async with (
            two_servers(server_tls) as port,
            aiohttp.ClientSession(
                f"http{suffix}://localhost:{port}", connector=connector
            ) as client,
        ):
            seen = []
            for path in (API, FILE, FILE, API, FILE, API):
                async with client.put(path, data=CONTENT) as reply:
                    digest = hashlib.sha256(await reply.read()).digest()
                    assert digest == hashlib.sha256(CONTENT[::-1]).digest()
                    seen.append(json.loads(reply.headers["facts"]))
            async with client.ws_connect(f"{API}/tunnels/connect") as socket:
                seen.append(json.loads(await socket.receive_str()))

        names, schemes, clients, addresses = zip(*seen, strict=True)
        assert names == ("api", "data", "data", "api", "data", "api", "data")
        assert schemes == (f"http{suffix}",) * 6 + (f"ws{suffix}",)
        assert clients == (clients[0],) * 7
        assert addresses == (["127.0.0.1", port],) * 7

    uvloop.run(asyncio.wait_for(run(), 60))


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ("GET /v1/sandboxes/x/files/archive?path=a HTTP/1.1", True),
        ("POST /v1/sandboxes/x/commands HTTP/1.1", True),
        ("GET /v1/sandboxes/x/commands/y/events HTTP/1.1", True),
        ("POST /process.Process/Start HTTP/1.1", True),
        ("GET /any HTTP/1.1\r\nHOST: 8000-x.ports.example.com", True),
        ("GET /any HTTP/1.1\r\nfireyard-sandbox: x", True),
        ("GET /v1/sandboxes/x/files/stat?path=a HTTP/1.1", False),
        ("POST /v1/sandboxes HTTP/1.1\r\nHost: 127.0.0.1:8700", False),
        ("POST /internal/v1/heartbeat HTTP/1.1", False),
    ],
)
def test_only_requests_with_a_guests_data_are_bulk(head, expected):
    assert is_bulk(head.encode()) == expected
