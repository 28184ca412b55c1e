"""Destinations: a name, wildcard, address or range, with optional ports."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_interface

import idna

from fireyard.model import limits

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

EVERY_PORT = range(1, 65_536)

_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
# Resolvers and URL parsers read a name that ends in a number, like 127.1, as an address.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://(?:[^/?#]*@)?([^/?#]*).*", re.DOTALL)
_WITH_PORTS = re.compile(r"(\[.*\]|[^:]*):([^:]*)")
_PORTS = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")
_NAME_CHARACTERS = 253


@dataclass(frozen=True)
class Destination:
    """The hosts and ports of a policy entry, a credential or an operator's setting."""

    host: str | Network
    """A host name, a wildcard such as `*.example.com`, or a range of addresses."""
    ports: range | None = None

    def holds(self, host: str | Address) -> bool:
        """Return whether the entry matches `host`, whatever the port.

        `*.example.com` matches names at any depth below example.com, but not example.com itself.
        """
        if not isinstance(self.host, str):
            return not isinstance(host, str) and host in self.host
        if not isinstance(host, str):
            return False
        return host.endswith(self.host[1:]) if self.host.startswith("*.") else host == self.host

    def covers(self, other: "Destination") -> bool:
        """Return whether the entry matches every host of `other`, whatever the port."""
        if isinstance(other.host, str):
            return self.holds(other.host)
        return self.holds(other.host[0]) and self.holds(other.host[-1])

    def meets(self, other: "Destination", other_ports: Sequence[int]) -> bool:
        """Return whether the entry has a host and a port in common with `other` on those ports."""
        has_host = self.covers(other) or other.covers(self)
        return has_host and share_a_port(self.ports or EVERY_PORT, other_ports)

    def __str__(self) -> str:
        host = self.host
        text = str(host if isinstance(host, str) or host.num_addresses > 1 else host[0])
        if self.ports is None:
            return text
        first, last = self.ports[0], self.ports[-1]
        text = f"[{text}]" if isinstance(host, IPv6Network) else text
        return f"{text}:{first}" if first == last else f"{text}:{first}-{last}"


@lru_cache(4096)
def parse_destination(text: str) -> Destination:
    """Parse an entry such as `*.example.com:8443`. A ValueError says how to fix the entry."""
    if len(text) > limits.DESTINATION_CHARACTERS:
        raise ValueError(f"an entry may have at most {limits.DESTINATION_CHARACTERS} characters")
    text = trim(text)
    if url := _URL.fullmatch(text):
        # The error omits the rest, because a pasted URL may hold a password.
        raise ValueError(f"this is a URL. Write only its host: {url[1]!r}")
    split = _WITH_PORTS.fullmatch(text)
    host, ports = (split[1], _parse_ports(split[2])) if split else (text, None)
    if host == "*":
        raise ValueError(
            "'*' is not a valid entry. To allow every public host, set the mode to `internet`"
        )
    if network := _parse_network(host.removeprefix("[").removesuffix("]")):
        return Destination(network, ports)
    if "/" in host:
        before = host.partition("/")[0]
        raise ValueError(f"{text!r} is neither a host nor a range. For a host, write {before!r}")
    wildcard = "*." if host.startswith("*.") else ""
    return Destination(wildcard + parse_name(host.removeprefix(wildcard)), ports)


def parse_name(text: str) -> str:
    """Normalise a host name to lower-case ASCII with no trailing dot."""
    try:
        mapped = text.lower() if text.isascii() else idna.uts46_remap(text, std3_rules=False)
        labels = [
            label if label.isascii() else idna.alabel(label).decode()
            for label in mapped.removesuffix(".").split(".")
        ]
    except UnicodeError:
        labels = [""]
    name = ".".join(labels)
    if not all(map(_LABEL.fullmatch, labels)) or len(name) > _NAME_CHARACTERS:
        raise ValueError(f"{text!r} is not a host name like example.com or *.example.com")
    if _NUMBER.fullmatch(labels[-1]):
        raise ValueError(f"{text!r} is not an address like 192.0.2.1")
    return name


def parse_host(text: str) -> str | Address:
    """Parse the name or address that a client gave in a TLS handshake or an HTTP request."""
    try:
        address = ip_address(text.removeprefix("[").removesuffix("]"))
    except ValueError:
        return parse_name(text)
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def share_a_port(one: Sequence[int], other: Sequence[int]) -> bool:
    """Return whether two ranges or short lists of ports have a port in common."""

    def ends(ports: Sequence[int]) -> Sequence[int]:
        return (ports[0], ports[-1]) if isinstance(ports, range) else ports

    return any(port in other for port in ends(one)) or any(port in one for port in ends(other))


def trim(text: str) -> str:
    """Strip the white space and invisible marks that copying or saving puts around a value."""
    return text.strip().strip("\ufeff\u200b").strip()


def _parse_ports(text: str) -> range:
    if match := _PORTS.fullmatch(text):
        first, last = int(match[1]), int(match[2] or match[1])
        if first in EVERY_PORT and last in EVERY_PORT and first <= last:
            return range(first, last + 1)
    raise ValueError(f"{text!r} is not a port from 1 to 65535, or a range like 8000-8100")


def _parse_network(text: str) -> Network | None:
    try:
        interface = ip_interface(text)
    except ValueError:
        return None
    network = interface.network
    if int(interface.ip) != int(network[0]):
        raise ValueError(
            f"{text!r} is not the start of its range. Write {network} or {interface.ip}"
        )
    if isinstance(network, IPv6Network) and (mapped := network[0].ipv4_mapped) is not None:
        return IPv4Network((mapped, network.prefixlen - 96))
    return network
