"""Traffic passes through the gateway whole, and leaves no memory claimed."""

import asyncio
import hashlib
import socket

import httpx
import pytest
import websockets

from harness.gateway import HOST, HOST_ADDRESS, guest_tls, plain_settings
from harness.waiting import until
from harness.web import noise

VERSIONS = ["1.1", "2", "grpc"]
CERTIFICATE_BYTES = 18 * 1024


async def all_released(gateway, guest):
    await until(lambda: gateway.memory_of(guest).claimed <= CERTIFICATE_BYTES)


@pytest.mark.parametrize("version", VERSIONS)
async def test_large_bodies_pass_whole_in_both_directions(gateway, guest, version):
    data = noise(1_500_000)

    async def in_pieces():
        for start in range(0, len(data), 100_000):
            yield data[start : start + 100_000]

    async with guest.client(version) as client:
        download = await client.get(f"/noise/{len(data)}")
        uploads = [await client.post("/hash", content=body) for body in (data, in_pieces())]

    assert download.content == data
    assert [reply.text for reply in uploads] == [hashlib.sha256(data).hexdigest()] * 2
    await all_released(gateway, guest)


@pytest.mark.parametrize("version", VERSIONS)
async def test_a_stream_is_passed_on_as_it_arrives(guest, web, version):
    async with guest.client(version) as client, client.stream("GET", "/events/a") as reply:
        parts = reply.aiter_bytes()
        assert await anext(parts) == b"data: first\n\n"
        web.released.add("a")
        assert await anext(parts) == b"data: last\n\n"


async def test_a_slow_reader_gets_the_end_of_a_reply_whose_host_has_closed(guest):
    async with guest.client() as client, client.stream("GET", "/noise/700001?close") as reply:
        await asyncio.sleep(0.1)
        assert await reply.aread() == noise(700_001)


async def test_a_websocket_carries_large_messages(gateway, guest):
    url, data = f"wss://{HOST}:{guest.port}/socket", noise(300_000)

    async with websockets.connect(url, host=guest.address, ssl=guest_tls(), proxy=None) as link:
        await link.recv()
        await link.send(data)
        assert await link.recv() == data[::-1]

    await all_released(gateway, guest)


async def test_raw_tcp_passes_in_both_directions_and_can_be_half_closed(gateway):
    async def reverse(reader, writer):
        writer.write((await reader.read())[::-1])
        writer.close()

    data = b"\0" + noise(1_000_000)
    async with await asyncio.start_server(reverse, HOST_ADDRESS, 0) as server:
        port = server.sockets[0].getsockname()[1]
        guest = await gateway.attach("box", plain_settings(port, "internet"), port)
        reader, writer = await asyncio.open_connection(guest.address, port)
        writer.write(data)
        writer.write_eof()

        assert await reader.read() == data[::-1]
        writer.close()
    await all_released(gateway, guest)


async def test_a_handshake_that_arrives_in_pieces_is_understood(guest):
    async def dribble(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(guest.address, guest.port)
        far_writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        async def copy(source, destination, size):
            while data := await source.read(size):
                destination.write(data)
                await asyncio.sleep(0.001)
            destination.close()

        await asyncio.gather(copy(reader, far_writer, 23), copy(far_reader, writer, 65_536))

    async with (
        await asyncio.start_server(dribble, "127.0.0.3", guest.port),
        guest.client() as client,
    ):
        assert (await client.get(f"https://127.0.0.3:{guest.port}/")).text == "hello\n"


async def test_a_host_that_does_not_speak_tls_is_a_502(gateway):
    def answer(_, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    async with await asyncio.start_server(answer, HOST_ADDRESS, 0) as server:
        port = server.sockets[0].getsockname()[1]
        guest = await gateway.attach("box", plain_settings(port), port)

        reply = await guest.get("/")

    assert (reply.status_code, "WRONG_VERSION_NUMBER" in reply.text) == (502, True)
    await all_released(gateway, guest)


async def test_a_guest_that_leaves_ends_its_wait_for_the_host(gateway, guest, monkeypatch):
    monkeypatch.setattr("fireyard.gateway.inbound.flow._AFTER_GUEST_LEFT_SECONDS", 0)

    async with guest.client() as client, client.stream("GET", "/events/never") as reply:
        await anext(reply.aiter_bytes())

    await all_released(gateway, guest)


async def test_certificates_for_many_names_are_not_all_kept(gateway, guest):
    tls = guest_tls()

    for number in range(40):
        name = f"n{number}.test"
        _, writer = await asyncio.open_connection(
            guest.address, guest.port, ssl=tls, server_hostname=name
        )
        writer.transport.abort()

    await until(lambda: gateway.memory_of(guest).claimed == 32 * CERTIFICATE_BYTES)


async def test_a_connection_past_the_memory_limit_is_recorded_and_others_go_on(
    gateway, guest, monkeypatch
):
    monkeypatch.setattr("fireyard.gateway.quotas.memory._HANDSHAKE_WAIT_SECONDS", 0)
    memory = gateway.memory_of(guest)
    async with guest.client() as early:
        await early.get("/")

        with memory.claim(27 * 2**20), pytest.raises(httpx.TransportError):
            await guest.get("/")

        assert (await early.get("/")).text == "hello\n"
    assert "32 MiB of the gateway's memory" in gateway.decisions_of(guest)[-1].rule
