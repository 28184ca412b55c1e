"""Resolve names and connect to hosts on behalf of sandboxes. No other module does so."""

import asyncio
import socket
import ssl
from contextlib import ExitStack
from http import HTTPStatus
from ipaddress import IPv4Address
from typing import Any

import dns.asyncresolver
import dns.exception
import dns.message
import dns.resolver
from dns.nameserver import Do53Nameserver
from dns.rdatatype import RdataType
from dns.rrset import RRset

from fireyard.gateway.denial import DenialError
from fireyard.gateway.outbound.platform_addresses import PlatformAddresses
from fireyard.gateway.quotas.memory import MemoryLimitError
from fireyard.gateway.settings import GatewaySettings
from fireyard.gateway.transport.connection import Connection
from fireyard.gateway.transport.resources import SandboxResources
from fireyard.model import limits
from fireyard.model.address_space import PLATFORM_RULE, AddressSpace, is_this_host

_CACHED_ANSWERS = 500
_CACHED_RECORDS_PER_ANSWER = 16
_ADDRESSES_PER_NAME = 16
_LOOKUP_BYTES = 16 * limits.KIB


class UnknownNameError(DenialError):
    """The name does not exist (NXDOMAIN)."""


class _ShortAnswers(Do53Nameserver):
    """A name server that is never queried over TCP.

    A guest may own the zone that it asks about, and a long answer is slow to parse.
    """

    async def async_query(self, *arguments: Any, **options: Any) -> dns.message.Message:
        if options["max_size"]:
            raise dns.exception.FormError
        return await super().async_query(*arguments, **options)


class _SmallAnswers(dns.resolver.LRUCache):
    """A cache that all sandboxes share, and that no sandbox can fill with large answers."""

    def put(self, key: dns.resolver.CacheKey, value: dns.resolver.Answer) -> None:
        records = sum(len(found) for section in value.response.sections for found in section)
        if records <= _CACHED_RECORDS_PER_ANSWER:
            super().put(key, value)


class Dialer:
    """Opens outbound connections, but never to a blocked address or to the platform itself."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.space = AddressSpace(settings.egress_open, settings.egress_closed)
        self._connect_seconds = settings.egress_connect_seconds
        self._resolver = _make_resolver(settings)
        self._tls_contexts = {
            is_http2: _make_tls_context(settings, is_http2) for is_http2 in (False, True)
        }
        self.platform = PlatformAddresses(settings, self._resolver)

    async def look_up(
        self, name: str, kind: RdataType, resources: SandboxResources
    ) -> RRset | None:
        """Return the name's records of one type, or None. Raise `DenialError` on failure."""
        try:
            with resources.memory.claim(_LOOKUP_BYTES):
                answer = await self._resolver.resolve(f"{name}.", kind, raise_on_no_answer=False)
        except MemoryLimitError:
            raise _out_of_memory(resources) from None
        except dns.resolver.NXDOMAIN:
            raise UnknownNameError("there is no such name", HTTPStatus.BAD_GATEWAY) from None
        except dns.exception.DNSException:
            raise DenialError("no name server answered", HTTPStatus.BAD_GATEWAY) from None
        return answer.rrset

    async def resolve(self, name: str, resources: SandboxResources) -> list[IPv4Address]:
        """Return the name's IPv4 addresses, up to a limit."""
        records = await self.look_up(name, RdataType.A, resources)
        return [IPv4Address(record.address) for record in records or ()][:_ADDRESSES_PER_NAME]

    async def dial(
        self,
        resources: SandboxResources,
        address: IPv4Address,
        port: int,
        server_name: str | None = None,
        offers_http2: bool = False,
    ) -> Connection:
        """Connect to an address, or raise `DenialError`.

        With a `server_name`, use TLS and verify the host's certificate for that name.
        """
        reason = self.space.find_bar(address)
        if reason or is_this_host(address) or await self.platform.contains(address):
            raise DenialError(reason or PLATFORM_RULE)
        return await self._connect(resources, address, port, server_name, offers_http2)

    async def _connect(
        self,
        resources: SandboxResources,
        address: IPv4Address,
        port: int,
        server_name: str | None,
        offers_http2: bool,
    ) -> Connection:
        try:
            with ExitStack() as unless_connected:
                sock = unless_connected.enter_context(socket.socket())
                connection = Connection(sock, resources, is_guest_side=False)
                unless_connected.callback(connection.abort)
                async with asyncio.timeout(self._connect_seconds):
                    await connection.connect(str(address), port)
                    if server_name:
                        await connection.start_tls(self._tls_contexts[offers_http2], server_name)
                unless_connected.pop_all()
        except MemoryLimitError:
            raise _out_of_memory(resources) from None
        except ssl.SSLCertVerificationError as error:
            rule = f"the host's certificate cannot be trusted ({error.verify_message})"
            raise DenialError(rule, HTTPStatus.BAD_GATEWAY) from None
        except OSError as error:
            cause = error.strerror or str(error) or "timed out"
            rule = f"the destination is allowed, but {address} did not answer ({cause})"
            raise DenialError(rule, HTTPStatus.BAD_GATEWAY) from None
        return connection


def _out_of_memory(resources: SandboxResources) -> DenialError:
    return DenialError(resources.memory.rule, HTTPStatus.TOO_MANY_REQUESTS, retry_after=1)


def _make_resolver(settings: GatewaySettings) -> dns.asyncresolver.Resolver:
    try:
        resolver = dns.asyncresolver.Resolver()
    except dns.resolver.NoResolverConfiguration:  # A machine with no network still runs sandboxes.
        resolver = dns.asyncresolver.Resolver(configure=False)
    addresses = settings.egress_nameservers or resolver.nameservers
    resolver.nameservers = [_ShortAnswers(str(address)) for address in addresses]
    resolver.use_edns(payload=limits.DNS_ANSWER_BYTES)
    resolver.cache = _SmallAnswers(_CACHED_ANSWERS)
    return resolver


def _make_tls_context(settings: GatewaySettings, offers_http2: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if settings.egress_ca_file:
        # OpenSSL would miss a first certificate that follows a byte-order mark.
        text = settings.egress_ca_file.read_text("utf-8-sig", errors="ignore")
        context.load_verify_locations(cadata=text.encode("ascii", errors="ignore").decode())
    context.set_alpn_protocols(["h2", "http/1.1"] if offers_http2 else ["http/1.1"])
    return context
