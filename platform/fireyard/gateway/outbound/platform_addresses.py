"""Track the addresses behind the platform's own names, which sandboxes must not reach."""

import asyncio
import logging
import time
from http import HTTPStatus
from ipaddress import IPv4Address

import dns.exception
import dns.resolver
from dns.asyncresolver import Resolver

from fireyard.gateway.denial import DenialError
from fireyard.gateway.settings import GatewaySettings
from fireyard.model.destinations import parse_destination

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 5
_PUBLIC_REFRESH_SECONDS = 60
_REMEMBERED_SECONDS = 24 * 3600


class PlatformAddresses:
    """Remembers each address for a day, because a load balancer shows only some at a time."""

    def __init__(self, settings: GatewaySettings, resolver: Resolver) -> None:
        hosts = (parse_destination(entry).host for entry in settings.egress_closed)
        self._names = [host for host in hosts if isinstance(host, str) and "*" not in host]
        self._resolver = resolver
        # Inside a VPC the Kubernetes API's name gives only its private addresses.
        self._public = Resolver(configure=False)
        self._public.nameservers = list(map(str, settings.egress_public_nameservers))
        self._seen: dict[IPv4Address, float] = {}
        self._has_asked = asyncio.Event()
        self._is_known = False

    async def contains(self, address: IPv4Address) -> bool:
        """Return whether the address is the platform's.

        Raises `DenialError` until the names have been resolved once.
        """
        await self._has_asked.wait()
        if not self._is_known:
            rule = "the gateway has not yet resolved the platform's own addresses. Retry"
            raise DenialError(rule, HTTPStatus.SERVICE_UNAVAILABLE)
        return address in self._seen

    async def watch(self) -> None:
        """Resolve the platform's names every few seconds, until cancelled."""
        asked_publicly = -float(_PUBLIC_REFRESH_SECONDS)
        while True:
            now = time.monotonic()
            if self._public.nameservers and now - asked_publicly >= _PUBLIC_REFRESH_SECONDS:
                asked_publicly = now
                await self._ask(self._public, over_tcp=True)
            if await self._ask(self._resolver, over_tcp=False):
                self._is_known = True
                recent = now - _REMEMBERED_SECONDS
                self._seen = {address: at for address, at in self._seen.items() if at > recent}
            self._has_asked.set()
            await asyncio.sleep(_REFRESH_SECONDS)

    async def _ask(self, resolver: Resolver, over_tcp: bool) -> bool:
        for name in self._names:
            try:
                answer = await resolver.resolve(f"{name}.", "A", tcp=over_tcp)
            except (dns.resolver.NXDOMAIN, dns.resolver.NoAnswer):
                continue
            except dns.exception.DNSException as error:
                log.warning("cannot resolve the platform's name %s: %s", name, error)
                return False
            self._seen |= {IPv4Address(record.address): time.monotonic() for record in answer}
        return True
