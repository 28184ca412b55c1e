"""Which name a guest means, when its protocol carries only an address."""

from contextlib import suppress
from ipaddress import IPv4Address

from cachetools import LRUCache

from fireyard.gateway.denial import DenialError
from fireyard.gateway.outbound.dialer import Dialer
from fireyard.gateway.transport.resources import SandboxResources

_REMEMBERED_ADDRESSES = 512
_NAMES_PER_ADDRESS = 4
_NAMES_TRIED = 16


class ResolvedNames:
    """The names that one sandbox has recently looked up, by their addresses."""

    def __init__(self, dialer: Dialer, resources: SandboxResources) -> None:
        self._dialer = dialer
        self._resources = resources
        self._names: LRUCache[IPv4Address, list[str]] = LRUCache(_REMEMBERED_ADDRESSES)

    def add(self, name: str, address: IPv4Address) -> None:
        """Remember an answer that the guest was given."""
        others = [other for other in self.of(address) if other != name]
        self._names[address] = [name, *others][:_NAMES_PER_ADDRESS]

    def of(self, address: IPv4Address) -> list[str]:
        """Return the names that have led to the address, newest first."""
        return self._names.get(address, [])

    async def look_for(self, address: IPv4Address, hosts: list[str]) -> None:
        """Resolve these hosts until one has the address.

        A guest may keep an address for longer than this process, as after a resume.
        """
        for name in [host for host in hosts if "*" not in host][:_NAMES_TRIED]:
            with suppress(DenialError):
                if address in await self._dialer.resolve(name, self._resources):
                    return self.add(name, address)
        return None
