"""A real gateway with no VM and no root: its sandboxes and its only host are on loopback.

Each sandbox's listener has an address of its own, and the same port as the host. Every name leads
to the host, so nothing else can be dialled.
"""

import asyncio
import itertools
import socket
import ssl
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Address

import aiohttp
import httpx
from cryptography.fernet import Fernet

from fireyard.gateway.metrics import DecisionCounts
from fireyard.gateway.outbound.dialer import Dialer
from fireyard.gateway.settings import GatewaySettings
from fireyard.gateway.shard import GatewayShard
from fireyard.model.gateway import Attachment, EgressSettings, GatewayRequest, HostCa
from fireyard.model.network import NetworkPolicy
from fireyard.serving.certificates import Issuer, new_private_key, private_key_pem
from fireyard.serving.tls import load_identity
from harness.waiting import PATIENCE_SECONDS

HOST, HOST_ADDRESS = "host.test", "127.0.0.2"

_guest_addresses = (IPv4Address("127.1.0.1") + number for number in itertools.count())


@cache
def authority():
    return Issuer.new_root("Test", new_private_key(), path_length=1)


def host_tls(*protocols):
    context, key = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), new_private_key()
    load_identity(context, key, authority().certify(HOST, key.public_key()))
    context.set_alpn_protocols(protocols or ["http/1.1"])
    return context


def guest_tls(*protocols, certificate=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=certificate or authority().certificate)
    context.set_alpn_protocols(protocols or ["http/1.1"])
    return context


def plain_settings(port, mode="allowlist"):
    """Settings for a sandbox that may reach the host, and that has no credential."""
    policy = NetworkPolicy(mode=mode, allow=[f"{HOST}:{port}"] if mode == "allowlist" else [])
    key = Fernet.generate_key().decode()
    return EgressSettings(version=1, policy=policy, ceiling=None, credentials=[], key=key)


class _LoopbackSpace:
    def find_bar(self, host):
        return None


class _LoopbackDialer(Dialer):
    """Stands for an internet that has one host."""

    def __init__(self, settings, certificate):
        self.space = _LoopbackSpace()
        self._connect_seconds = settings.egress_connect_seconds
        self._tls_contexts = {
            False: guest_tls(certificate=certificate),
            True: guest_tls("h2", "http/1.1", certificate=certificate),
        }

    async def resolve(self, name, resources):
        return [IPv4Address(HOST_ADDRESS)]

    async def dial(self, resources, address, port, server_name=None, offers_http2=False):
        return await self._connect(resources, HOST_ADDRESS, port, server_name, offers_http2)


@dataclass
class Guest:
    """A sandbox's way out. Connect to `address`, and name `HOST`."""

    id: str
    address: str
    port: int

    def client(self, version="1.1"):
        """An HTTP client. With the version "grpc", HTTP/2 is used on both sides of the gateway."""

        trailers = {"TE": "trailers"} if version == "grpc" else {}

        async def name_host(request):
            request.extensions["sni_hostname"] = HOST

        return httpx.AsyncClient(
            base_url=f"https://{self.address}:{self.port}",
            headers={"Host": f"{HOST}:{self.port}"} | trailers,
            verify=guest_tls(),
            http2=version != "1.1",
            event_hooks={"request": [name_host]},
            limits=httpx.Limits(max_connections=None),
            timeout=PATIENCE_SECONDS,
            trust_env=False,
        )

    async def get(self, path, version="1.1", **headers):
        async with self.client(version) as client:
            return await client.get(path, headers=headers)


class LoopbackGateway:
    def __init__(self, gateway):
        self.gateway = gateway
        self._guests = {}

    async def attach(self, sandbox_id, settings, port):
        """Serve a sandbox, or change the settings of one that is served."""
        listeners = []
        if sandbox_id not in self._guests:
            guest = self._guests[sandbox_id] = Guest(sandbox_id, str(next(_guest_addresses)), port)
            listeners = [socket.create_server((guest.address, port), backlog=512)]
        attachment = Attachment(sandbox_id=sandbox_id, namespace=0, settings=settings)
        await self.gateway.apply(GatewayRequest(attach=attachment), listeners)
        return self._guests[sandbox_id]

    async def detach(self, *sandbox_ids):
        await self.gateway.apply(GatewayRequest(detach=list(sandbox_ids)), [])
        for sandbox_id in sandbox_ids:
            del self._guests[sandbox_id]

    async def detach_all(self):
        await self.detach(*self._guests)

    def memory_of(self, guest):
        return self.gateway._sandboxes[guest.id].memory

    def decisions_of(self, guest):
        with self.gateway._shared.journal.reporting() as decisions:
            return decisions.get(guest.id, [])


@asynccontextmanager
async def running_gateway(control_url="", issuer=None, **settings):
    issuer = issuer or authority()
    settings = GatewaySettings(
        **{"gateway_socket": "", "gateway_uid": 1, "egress_mib_per_second": 1e6} | settings,
        control_url=control_url,
    )
    async with aiohttp.ClientSession() as session:
        dialer = _LoopbackDialer(settings, issuer.certificate)
        gateway = GatewayShard(settings, dialer, session, DecisionCounts(1), shard=0)
        own = HostCa(certificate=issuer.certificate, private_key=private_key_pem(issuer.key))
        await gateway.apply(GatewayRequest(authority=own), [])
        served = LoopbackGateway(gateway)
        try:
            yield served
        finally:
            await served.detach_all()


@asynccontextmanager
async def serving_host(app):
    """Serve an ASGI application as the host, over HTTP/1.1 and HTTP/2. Yields the port."""
    from hypercorn.asyncio import serve  # The gateway's own process does not load it.
    from hypercorn.config import Config

    class WithTls(Config):
        ssl_enabled = True

        def create_ssl_context(self):
            return host_tls("h2", "http/1.1")

    listener = socket.create_server((HOST_ADDRESS, 0), backlog=512)
    port, stop, config = listener.getsockname()[1], asyncio.Event(), WithTls()
    config.bind, config.backlog = [f"fd://{listener.detach()}"], 512
    config.graceful_timeout, config.errorlog = 0, None
    server = asyncio.create_task(serve(app, config, shutdown_trigger=stop.wait))
    try:
        yield port
    finally:
        stop.set()
        await server
