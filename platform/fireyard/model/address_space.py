"""The destinations that no network policy can allow: the platform, and non-public addresses."""

import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address

from fireyard.model.destinations import Address, Destination, parse_destination

_NEVER = {
    IPv4Network("0.0.0.0/8"): "this host",
    IPv4Network("127.0.0.0/8"): "this host",
    IPv4Network("169.254.0.0/16"): "link-local",
    IPv4Network("192.0.0.0/24"): "the sandbox's own link",
    IPv4Network("224.0.0.0/3"): "multicast or reserved",
}
_PRIVATE = [
    IPv4Network(cidr)
    for cidr in ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "198.18.0.0/15")
]
# Names that only ever describe the network that the gateway is in.
_LOCAL_NAMES = ("*.arpa", "*.localhost", "*.cluster.local")

NOT_PUBLIC = (*_NEVER, *_PRIVATE)
PLATFORM_RULE = "it belongs to the platform, which no sandbox may reach"


def check_openable(network: IPv4Network) -> IPv4Network:
    """Return `network` if it is a private range, which an operator may open to sandboxes."""
    if not any(network.subnet_of(private) for private in _PRIVATE):
        raise ValueError(
            f"{network} is not within a private range ({', '.join(map(str, _PRIVATE))})"
        )
    return network


def is_this_host(address: IPv4Address) -> bool:
    """Return whether the address belongs to this machine.

    The kernel routes only from a local address. No packet is sent.
    """
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((str(address), 0))
            probe.connect((str(address), 1))
        except OSError:
            return False
    return True


class AddressSpace:
    """The hosts that a gateway may connect to, whatever a sandbox's policy says.

    `opened` lists the private ranges that the operator allows. `closed` lists the platform's own
    names and addresses.
    """

    def __init__(self, opened: Iterable[IPv4Network] = (), closed: Iterable[str] = ()) -> None:
        self._opened = list(opened)
        self._closed = [parse_destination(entry) for entry in (*closed, *_LOCAL_NAMES)]

    def find_total_bar(self, destination: Destination) -> str | None:
        """Return why no sandbox may reach any host of the destination, if that is so."""
        if isinstance(host := destination.host, str):
            return self.find_bar(host)
        if not isinstance(host, IPv4Network):
            return None  # Policies for other platforms list IPv6 ranges, which match nothing here.
        closed = [it.host for it in self._closed if isinstance(it.host, IPv4Network)]
        is_opened = any(host.overlaps(opened) for opened in self._opened)
        barred = [*closed, *_NEVER, *([] if is_opened else _PRIVATE)]
        return self.find_bar(host[0]) if any(map(host.subnet_of, barred)) else None

    def find_bar(self, host: str | Address) -> str | None:
        """Return why no sandbox may reach `host`, or None if the sandbox's policy decides."""
        # No IPv6 address is ever dialled, so no IPv6 address can disguise a private address.
        if isinstance(host, IPv6Address):
            return "sandboxes have no IPv6"
        if any(closed.holds(host) for closed in self._closed):
            return PLATFORM_RULE
        if isinstance(host, str):
            return None if "." in host else "it is not a full host name"
        for network, kind in _NEVER.items():
            if host in network:
                return f"{host} is {kind}, which no sandbox may reach"
        for network in _PRIVATE:
            if host in network and not any(host in opened for opened in self._opened):
                return f"{host} is in the private range {network}, which only an operator can open"
        return None
