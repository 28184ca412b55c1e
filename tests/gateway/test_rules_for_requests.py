"""Rules for requests, other protocols and pass-through, between real clients and servers."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress
from ipaddress import IPv4Address

import pytest
import websockets

from fireyard.model.network import SetNetwork
from harness.gateway import HOST, HOST_ADDRESS, guest_tls, host_tls, plain_settings, running_gateway
from harness.waiting import until


async def attach(gateway, port, ceiling=None, **policy):
    """In an entry, `@` stands for the host and its port. The guest has looked the host up."""

    def parse(lists):
        entries = {
            name: [it.replace("@", f"{HOST}:{port}") for it in value] if name != "mode" else value
            for name, value in lists.items()
        }
        return SetNetwork(**entries).policy

    policies = {"policy": parse(policy), "ceiling": ceiling and parse(ceiling)}
    guest = await gateway.attach("box", plain_settings(port).model_copy(update=policies), port)
    gateway.gateway._sandboxes["box"]._sandbox.names.add(HOST, IPv4Address(guest.address))
    return guest


@pytest.mark.parametrize("version", ["1.1", "2"])
async def test_each_request_of_a_connection_is_judged(gateway, port, web, version):
    guest = await attach(gateway, port, allow=["GET,HEAD @/v1"], deny=["@/v1/private"])

    async with guest.client(version) as client:
        replies = [
            await client.get("/v1/a"),
            await client.post("/v1/a"),
            await client.head("/v1"),
            await client.get("/v1/private/a"),
            await client.get("/v1/a", headers={"X-HTTP-Method-Override": "DELETE"}),
            await client.get("/v1/a?%5Fmethod=delete"),
            await client.get("/v1/a", headers={"X_Original_URL": "/admin"}),
        ]

    assert [reply.status_code for reply in replies] == [200, 403, 200, 403, 403, 403, 403]
    assert [request.path for request in web.requests] == ["/v1/a", "/v1"]
    assert f"allows only `GET,HEAD {HOST}:{port}/v1` for this host" in replies[1].text
    assert f"denies `{HOST}:{port}/v1/private`" in replies[3].text


async def test_the_maximum_policy_narrows_a_wider_entry(gateway, port):
    guest = await attach(gateway, port, allow=["@"], ceiling={"allow": ["GET @"]})

    async with guest.client() as client:
        assert (await client.get("/")).status_code == 200
        assert "maximum policy allows only" in (await client.post("/")).text


@pytest.mark.parametrize("rule", ["POST @", f"POST {HOST}"])
async def test_a_deny_for_requests_is_enforced_in_the_mode_internet(gateway, port, rule):
    guest = await attach(gateway, port, mode="internet", deny=[rule])

    async with guest.client() as client:
        assert [(await client.request(it, "/")).status_code for it in ("GET", "POST")] == [200, 403]


async def test_a_websocket_is_judged_and_a_change_of_its_rule_cuts_it(gateway, port):
    def connect():
        url = f"wss://{HOST}:{port}/socket"
        return websockets.connect(url, host=guest.address, ssl=guest_tls(), proxy=None)

    guest = await attach(gateway, port, allow=["GET @/socket"])
    async with connect() as link:
        await link.recv()
        await attach(gateway, port, allow=["GET @/other"])
        with pytest.raises(websockets.ConnectionClosed):
            await link.recv()
    with pytest.raises(websockets.InvalidStatus, match="403"):
        await connect()


@asynccontextmanager
async def echo_server(greeting=b"", tls=None):
    """Yield the port, and everything that has arrived."""
    received = bytearray()

    async def serve(reader, writer):
        writer.write(greeting)
        with suppress(OSError):
            while data := await reader.read(1000):
                received.extend(data)
                writer.write(data)
        writer.close()

    listener = socket.create_server((HOST_ADDRESS, 0))
    async with await asyncio.start_server(serve, sock=listener, ssl=tls):
        yield listener.getsockname()[1], received


async def talk(guest, *pieces, greeting=b"", **options):
    """Send the pieces one by one, and return the reply's first line."""
    reader, writer = await asyncio.open_connection(guest.address, guest.port, **options)
    try:
        assert await reader.readexactly(len(greeting)) == greeting
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0.02)
        return await reader.readline()
    except ConnectionError:
        return b""
    finally:
        writer.transport.abort()


def without_alpn():
    context = guest_tls()
    context.set_alpn_protocols([])
    return {"ssl": context, "server_hostname": HOST}


@pytest.mark.parametrize("greeting", [b"", b"220 hello\n"], ids=["client first", "server first"])
@pytest.mark.parametrize("is_tls", [False, True], ids=["plain", "tls"])
async def test_a_name_with_a_port_carries_any_protocol(gateway, greeting, is_tls):
    async with echo_server(greeting, host_tls() if is_tls else None) as (port, _):
        guest = await attach(gateway, port, allow=["@"])

        reply = await talk(guest, b"PING\n", greeting=greeting, **without_alpn() if is_tls else {})

    assert reply == b"PING\n"
    assert [(it.host, it.is_allowed) for it in gateway.decisions_of(guest)] == [(HOST, True)]


async def test_http_without_alpn_is_still_inspected(gateway, port):
    guest = await attach(gateway, port, allow=["@"], deny=["@/admin"])

    for path, status in (("/", b"200"), ("/admin", b"403")):
        request = f"GET {path} HTTP/1.1\r\nHost: {HOST}:{port}\r\n\r\n".encode()
        assert (await talk(guest, request, **without_alpn())).split()[1] == status


@pytest.mark.parametrize(
    "policy",
    [
        {"allow": ["GET @"]},
        {"allow": ["@"], "ask": [HOST]},
        {"allow": ["@"], "ceiling": {"allow": ["GET @"]}},
        {"passthrough": ["@"]},
    ],
    ids=["a rule for requests", "ask", "the maximum policy", "pass-through"],
)
async def test_another_protocol_matches_no_rule_that_needs_inspection(gateway, policy):
    async with echo_server() as (port, received):
        guest = await attach(gateway, port, **policy)

        assert (await talk(guest, b"PING\n")).startswith(b"Fireyard refused")

    assert received == b""


@pytest.mark.parametrize("greeting", [b"", b"hello\n"])
@pytest.mark.parametrize(
    "pieces", [[b"G", b"ET", b" / HTTP/1.1\r\n"], [b"\r\nGET / HTTP/1.1\r\n"], [b"\x15", b"\x03\n"]]
)
async def test_http_and_tls_cannot_pose_as_another_protocol(gateway, pieces, greeting):
    async with echo_server(greeting) as (port, received):
        guest = await attach(gateway, port, allow=["@"])

        await talk(guest, *pieces, greeting=greeting)

    assert received == b"".join(pieces[:-1])
    assert "then sent HTTP or TLS" in gateway.decisions_of(guest)[-1].rule


async def test_a_change_cuts_a_relay(gateway):
    async with echo_server() as (port, _):
        guest = await attach(gateway, port, allow=["@"])
        reader, writer = await asyncio.open_connection(guest.address, port)
        for policy in ({"allow": ["@", "other.test"]}, {"allow": ["GET @"]}):
            writer.write(b"PING\n")
            assert await reader.readline() == b"PING\n"
            await attach(gateway, port, **policy)

        with pytest.raises(ConnectionResetError):
            await reader.readline()
        writer.close()


async def certificate_seen(address, port):
    _, writer = await asyncio.open_connection(address, port, ssl=guest_tls(), server_hostname=HOST)
    certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    writer.transport.abort()
    return certificate


async def test_pass_through_shows_the_hosts_own_certificate_for_that_name_only(gateway, port):
    own = await certificate_seen(HOST_ADDRESS, port)

    guest = await attach(gateway, port, allow=["@"])
    assert await certificate_seen(guest.address, port) != own
    await attach(gateway, port, passthrough=["@"])
    assert await certificate_seen(guest.address, port) == own
    other = {"ssl": guest_tls(), "server_hostname": "other.test"}
    assert b" 403 " in await talk(guest, b"GET / HTTP/1.1\r\nHost: other.test\r\n\r\n", **other)


async def test_pass_through_yields_to_a_credential_and_to_the_maximum_policy(gateway, port):
    guest = await attach(gateway, port, passthrough=["@"], ceiling={"allow": ["@"]})
    assert "but the organisation's maximum policy does not" in (await guest.get("/")).text

    policy = SetNetwork(passthrough=[f"{HOST}:{port}"]).policy
    masked = {"policy": policy, "masked_hosts": policy.passthrough}
    await gateway.attach("box", plain_settings(port).model_copy(update=masked), port)
    assert "has a credential for this host" in (await guest.get("/")).text


async def test_a_silent_client_is_logged_as_a_timeout(port):
    async with running_gateway(egress_connect_seconds=0.2) as gateway:
        guest = await attach(gateway, port, allow=["GET @"])

        await talk(guest)

        (decision,) = await until(lambda: gateway.decisions_of(guest))
    assert decision.rule == f"timed out: {HOST} is allowed, but the client sent nothing"
