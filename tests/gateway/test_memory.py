"""Whatever a sandbox does, the gateway's resident memory grows by less than the limit.

The gateway runs in a process of its own. Each load is made of connections that stall.
"""

import asyncio
import gzip
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import h2.connection
import pytest
from aiohttp import web
from cryptography.fernet import Fernet
from wsproto.utilities import generate_accept_token

from fireyard.model import limits
from fireyard.model.fingerprints import fingerprints_of
from fireyard.model.gateway import SentValue, SentValuesPage, SentValuesRequest
from harness.gateway import HOST, HOST_ADDRESS, guest_tls, host_tls, plain_settings
from harness.gateway_process import gateway_process
from harness.waiting import until
from harness.web import noise

LIMIT_MIB = limits.GATEWAY_MEMORY_BYTES / limits.MIB
KEPT_MIB = 12  # Python keeps partly used arenas, which the next sandbox uses again.
CONNECTIONS = 250
BLOCK = b"x" * 65_536
ENDLESS = b"Content-Length: 1000000000000\r\n\r\n"
SOCKET_KEY = b"dGhlIHNhbXBsZSBub25jZQ=="


class Load:
    """Both ends of a sandbox's connections, each on a thread. Neither end reads past a head."""

    def __init__(self, is_tls):
        self.requests = []
        """The path of each request that has reached the host."""
        self.guest = None
        self._listener = socket.create_server((HOST_ADDRESS, 0), backlog=512)
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32_768)
        self.port = self._listener.getsockname()[1]
        self._host_tls = host_tls() if is_tls else None
        self._guest_tls = {protocol: guest_tls(protocol) for protocol in ("http/1.1", "h2")}
        self._moved_at = time.monotonic()
        self._sockets, self._threads = [self._listener], []
        self.start(self._accept)

    def start(self, work, *arguments):
        def until_cut():
            with suppress(OSError):
                work(*arguments)

        self._threads.append(thread := threading.Thread(target=until_cut, daemon=True))
        thread.start()

    def connect(self, protocol="http/1.1", name=HOST, is_tls=True):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32_768)
        connection.connect((self.guest.address, self.port))
        if is_tls and self._host_tls:
            connection = self._guest_tls[protocol].wrap_socket(connection, server_hostname=name)
        return self._keep(connection)

    def flood(self, connection, block=BLOCK):
        while True:
            connection.sendall(block)
            self._moved_at = time.monotonic()

    async def until_stalled(self):
        self._moved_at = time.monotonic()
        await until(lambda: time.monotonic() > self._moved_at + 0.5, seconds=300)

    def stop(self):
        for connection in self._sockets:
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for connection in self._sockets:
            connection.close()

    def _accept(self):
        while True:
            self.start(self._serve, self._listener.accept()[0])

    def _serve(self, connection):
        if self._host_tls:
            connection = self._host_tls.wrap_socket(connection, server_side=True)
        if not (words := self._keep(connection).recv(100).split()):
            return
        self.requests.append(words[1])
        ok = b"HTTP/1.1 200 OK\r\n"
        match words[1]:
            case b"/download":
                connection.sendall(ok + ENDLESS)
                self.flood(connection)
            case b"/chunks":
                connection.sendall(ok + b"Transfer-Encoding: chunked\r\n\r\n")
                self.flood(connection, b"10000\r\n" + BLOCK + b"\r\n")
            case b"/gzip":
                connection.sendall(ok + b"Content-Encoding: gzip\r\n" + ENDLESS)
                self.flood(connection, gzip.compress(noise(20_000) + BLOCK))
            case b"/headers":
                connection.sendall(ok + b"a: b\r\n" * 2000 + ENDLESS)
            case b"/socket":
                accept = b"Sec-WebSocket-Accept: " + generate_accept_token(SOCKET_KEY)
                upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\n" + accept
                connection.sendall(b"HTTP/1.1 101 \r\n" + upgrade + b"\r\n\r\n")
                self.flood(connection, b"\x82\x7f" + len(BLOCK).to_bytes(8) + BLOCK)

    def _keep(self, connection):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32_768)
        self._sockets.append(connection)
        self._moved_at = time.monotonic()
        return connection


def head(line, *headers):
    return b"\r\n".join([line + b" HTTP/1.1", b"Host: " + HOST.encode(), *headers])


def each_of(count, action):
    """Return a scenario that does this for `count` connections. The gateway may cut any."""

    def scenario(load):
        def attempt(number):
            with suppress(OSError):
                action(load, number)

        with ThreadPoolExecutor(32) as threads:
            list(threads.map(attempt, range(count)))

    return scenario


def requesting(line, *headers, floods=False):
    def request(load, _):
        connection = load.connect()
        connection.sendall(head(line, *headers))
        if floods:
            load.start(load.flood, connection)

    return each_of(CONNECTIONS, request)


def over_http2(method, path):
    def request(load, _):
        connection, state = load.connect("h2"), h2.connection.H2Connection()
        state.initiate_connection()
        state.increment_flow_control_window(limits.MIB)
        named = {":method": method, ":scheme": "https", ":authority": HOST, ":path": path}
        for stream in (streams := range(1, 2 * CONNECTIONS // 5, 2)):
            state.send_headers(stream, list(named.items()), end_stream=method == "GET")

        def use_windows():
            while True:
                for stream in streams if method == "POST" else ():
                    while (size := min(16_384, state.local_flow_control_window(stream))) > 0:
                        state.send_data(stream, BLOCK[:size])
                connection.sendall(state.data_to_send())
                if not (data := connection.recv(65_536)):
                    return
                state.receive_data(data)

        load.start(use_windows)

    return each_of(5, request)


def http2_sending(data):
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    return each_of(8, lambda load, _: load.connect("h2").sendall(preface + data))


def begin_handshake(load, _):
    hello = b"\x01" + (130_000).to_bytes(3) + bytes(16_000)
    load.connect(is_tls=False).sendall(b"\x16\x03\x01" + len(hello).to_bytes(2) + hello)


UPGRADE = (b"Connection: Upgrade", b"Upgrade: websocket", b"Sec-WebSocket-Key: " + SOCKET_KEY)
UNKNOWN_SETTINGS = b"".join(
    (6000).to_bytes(3)
    + b"\x04\0\0\0\0\0"
    + b"".join(code.to_bytes(2) + bytes(4) for code in range(first, first + 1000))
    for first in range(100, 20_000, 1000)
)
DOWNLOADS = requesting(b"GET /download", b"\r\n")
WEBSOCKETS = requesting(b"GET /socket", *UPGRADE, b"\r\n", floods=True)
BOTH_DIRECTIONS = requesting(b"POST /download", ENDLESS, floods=True)
# Ordinary clients do these, so every connection must also be served.
ORDINARY = {
    "unread chunks": requesting(b"GET /chunks", b"\r\n"),
    "unread uploads": requesting(b"POST /", ENDLESS, floods=True),
    "unread WebSockets": WEBSOCKETS,
    "both directions": BOTH_DIRECTIONS,
    "unread HTTP/2 downloads": over_http2("GET", "/download"),
    "unread HTTP/2 uploads": over_http2("POST", "/"),
}
EXCESSIVE = {
    "unfinished heads": requesting(b"GET /", b"A: " + BLOCK[:60_000]),
    "many request headers": requesting(b"GET /", *[b"a: b"] * 2000, b"\r\n"),
    "many reply headers": requesting(b"GET /headers", b"\r\n"),
    "unfinished handshakes": each_of(CONNECTIONS, begin_handshake),
    "huge HTTP/2 frames": http2_sending(b"\xff\xff\xff\0\0\0\0\0\1" + bytes(6 * limits.MIB)),
    "unknown HTTP/2 settings": http2_sending(UNKNOWN_SETTINGS),
}


@asynccontextmanager
async def listing_control(key):
    """Stands for control, and lists one sent value."""
    cipher, value = Fernet(key), SentValue(hosts=[HOST], fingerprints=fingerprints_of(["k" * 40]))

    async def answer(request):
        asked = SentValuesRequest.model_validate_json(cipher.decrypt(await request.read()))
        page = SentValuesPage(nonce=asked.nonce, values=[value], cursor=1, is_last=True)
        return web.Response(body=cipher.encrypt(page.model_dump_json().encode()))

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def check(record_property, scenario, requests=0, is_masked=False, is_raw=False):
    """Check the peak and the release, once `requests` have reached the host and stalled."""
    load = Load(is_tls=not is_raw)
    settings = plain_settings(load.port, "internet" if is_raw else "allowlist")
    if is_masked:
        settings = settings.model_copy(update={"masked_hosts": [HOST]})
    async with AsyncExitStack() as stack:
        stack.callback(load.stop)
        url = await stack.enter_async_context(listing_control(settings.key))
        gateway = await stack.enter_async_context(gateway_process(url))
        # The first connection loads code that all sandboxes share.
        load.guest = await gateway.attach("first", settings, load.port)
        (await asyncio.to_thread(load.connect)).sendall(head(b"GET /", b"\r\n"))
        await until(lambda: load.requests)
        await gateway.detach(load.guest)
        load.guest = await gateway.attach("measured", settings, load.port)
        before = gateway.mib()
        gateway.forget_peak()

        await asyncio.to_thread(scenario, load)
        await until(lambda: len(load.requests) > requests)
        await load.until_stalled()

        growth = gateway.mib("VmHWM") - before
        record_property("peak_mib", round(growth, 1))
        assert growth <= LIMIT_MIB
        await gateway.detach(load.guest)
        await until(lambda: gateway.mib() - before < KEPT_MIB)
        record_property("kept_mib", round(gateway.mib() - before, 1))


async def test_unread_downloads_are_all_served_within_the_limit(record_property):
    await check(record_property, DOWNLOADS, CONNECTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ORDINARY)
async def test_other_stalled_connections_are_all_served_within_the_limit(record_property, name):
    await check(record_property, ORDINARY[name], CONNECTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [DOWNLOADS, WEBSOCKETS], ids=["downloads", "WebSockets"])
async def test_masking_stays_within_the_limit(record_property, scenario):
    await check(record_property, scenario, CONNECTIONS, is_masked=True)


@pytest.mark.slow
async def test_raw_tcp_stays_within_the_limit(record_property):
    await check(record_property, BOTH_DIRECTIONS, CONNECTIONS, is_raw=True)


@pytest.mark.slow
async def test_decompression_stays_within_the_limit(record_property):
    await check(record_property, requesting(b"GET /gzip", b"\r\n"), is_masked=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXCESSIVE)
async def test_excessive_input_stays_within_the_limit(record_property, name):
    await check(record_property, EXCESSIVE[name])
