"""The hosts that sandboxes reach in tests, and the record of all that arrives at them."""

import asyncio
import socket
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
from hypercorn.asyncio import serve
from hypercorn.config import Config

from fireyard.serving.certificates import FOR_SERVER, Issuer, new_private_key
from fireyard.serving.tls import load_identity
from harness.sealed import PLATFORM_HOST, in_background
from harness.web import WebHosts

NAMESERVER = "203.0.113.53"
CDN, OTHER, UNNAMED = "203.0.113.10", "203.0.113.20", "203.0.113.30"
LOAD_BALANCER, SEEN_FROM_OUTSIDE = "203.0.113.70", "203.0.113.71"
OPENED, CLUSTER = "10.77.0.9", "10.77.200.9"
PRIVATE = ("10.66.0.9", "172.16.0.9", "192.168.0.9", "100.64.0.9", "169.254.7.7")
ADDRESSES = (NAMESERVER, CDN, OTHER, UNNAMED, OPENED, CLUSTER, *PRIVATE)
ADDRESSES += (LOAD_BALANCER, SEEN_FROM_OUTSIDE)
ECHO_PORT, GREETING_PORT, HOST_PORT = 7000, 7001, 8000

# Any other name under .test, or of a registry, is one more of the CDN's customers.
_RECORDS = {
    "other.test": [OTHER],
    "api.platform.test": [LOAD_BALANCER],
    "alias-of-platform.test": [LOAD_BALANCER],
    "opened.test": [OPENED],
    "loopback.test": ["127.0.0.1"],
    "host.test": [PLATFORM_HOST],
    "mixed.test": [PRIVATE[0], CDN],
    "missing.test": None,
    **{f"private{number}.test": [address] for number, address in enumerate(PRIVATE)},
}
_SYN = 0x02
_IP_PROTOCOL = socket.htons(0x0800)


@dataclass(frozen=True)
class Packet:
    source: str
    destination: str
    protocol: int
    port: int
    size: int
    is_continuation: bool
    """Part of a TCP connection that is already open, perhaps since an earlier test."""


class Internet:
    def __init__(self, platform_side, namespace, folder):
        self.authority = Issuer.new_root("Test hosts", new_private_key())
        self.web = WebHosts(folder)
        self.records = dict(_RECORDS)
        self.queries = []
        self.connections_to_host = []
        self.namespace = namespace
        self._platform_side = platform_side
        self._packets = []
        self._capture = namespace.socket(socket.AF_PACKET, socket.SOCK_DGRAM, _IP_PROTOCOL)
        self._capture.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
        self._capture.setblocking(False)

    @property
    def packets(self):
        """Every IP packet that reached any of the hosts."""
        with suppress(BlockingIOError):
            while data := self._capture.recv(34):
                ends = map(socket.inet_ntoa, (data[12:16], data[16:20]))
                port, size = int.from_bytes(data[22:24]), int.from_bytes(data[2:4])
                goes_on = data[9] == socket.IPPROTO_TCP and data[33] != _SYN
                self._packets.append(Packet(*ends, data[9], port, size, goes_on))
        return self._packets

    def forget(self):
        for record in (self.packets, self.queries, self.connections_to_host, self.web.requests):
            record.clear()

    @contextmanager
    def running(self):
        listen = self.namespace.listen
        config = _WebConfig(self.authority)
        config.bind = [f"fd://{listen(port).detach()}" for port in (443, 8443)]
        config.insecure_bind = [f"fd://{listen(port).detach()}" for port in (80, 8080)]
        names = self.namespace.socket(socket.AF_INET, socket.SOCK_DGRAM)
        names.bind((NAMESERVER, 53))
        names.setblocking(False)
        plain = [
            (_echo, listen(ECHO_PORT)),
            (_answer_as_public_resolver, listen(53, NAMESERVER)),
            (_greet, listen(GREETING_PORT)),
            (self._answer_as_host, self._platform_side.listen(HOST_PORT)),
            (self._answer_as_host, listen(HOST_PORT)),
        ]

        async def serve_all():
            servers = [await asyncio.start_server(serve, sock=sock) for serve, sock in plain]
            await asyncio.gather(
                serve(self.web, config, shutdown_trigger=asyncio.Future),
                self._answer_queries(names),
                *(server.serve_forever() for server in servers),
            )

        with ExitStack() as stack:
            for closing in (names, self._capture):
                stack.enter_context(closing)
            stack.enter_context(in_background(serve_all))
            yield self

    async def _answer_as_host(self, reader, writer):
        self.connections_to_host.append(writer.get_extra_info("sockname")[0])
        await reader.read(1 << 16)
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async def _answer_queries(self, server):
        loop = asyncio.get_running_loop()
        while True:
            packet, client = await loop.sock_recvfrom(server, 4096)
            query = dns.message.from_wire(packet)
            reply, (question,) = dns.message.make_response(query), query.question
            name = question.name.to_text(omit_final_dot=True)
            self.queries.append(name)
            addresses = self.records.get(name, [CDN])
            found = {"A": addresses, "TXT": ['"hello"'], "AAAA": [f"::ffff:{PRIVATE[0]}"]}
            kind = dns.rdatatype.to_text(question.rdtype)
            if addresses is None:
                reply.set_rcode(dns.rcode.NXDOMAIN)
            elif kind in found:
                reply.answer.append(
                    dns.rrset.from_text_list(question.name, 0, "IN", kind, found[kind])
                )
            server.sendto(reply.to_wire(), client)


class _WebConfig(Config):
    """It has a good certificate for every name but impostor.test."""

    ssl_enabled = True
    errorlog = None
    graceful_timeout = 0
    keep_alive_timeout = 600

    def __init__(self, authority):
        super().__init__()
        self._authority = authority

    def create_ssl_context(self):
        def context_for(name):
            context, key = super(_WebConfig, self).create_ssl_context(), new_private_key()
            load_identity(context, key, self._authority.certify(name, key.public_key(), FOR_SERVER))
            return context

        def choose(connection, name, _):
            if name not in (None, "impostor.test"):
                connection.context = context_for(name)

        default = context_for("default.test")
        default.sni_callback = choose
        return default


async def _echo(reader, writer):
    with suppress(OSError, asyncio.CancelledError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()


async def _answer_as_public_resolver(reader, writer):
    query = dns.message.from_wire(
        await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
    )
    reply = dns.message.make_response(query)
    reply.answer.append(
        dns.rrset.from_text(query.question[0].name, 0, "IN", "A", SEEN_FROM_OUTSIDE)
    )
    writer.write(reply.to_wire(prepend_length=True))
    writer.close()


async def _greet(reader, writer):
    writer.write(b"220 hello\n")
    await _echo(reader, writer)
