"""Decide whether to pass, inspect or deny a connection, as a pure function of the settings.

A rule for an address lets bytes through unread. A rule for a name cannot, because one address
serves many names and the guest chooses which name it claims. Those connections are inspected: the
address that the guest dialled is ignored, and the gateway resolves each request's name itself.
"""

from dataclasses import dataclass
from enum import Enum, auto
from ipaddress import IPv4Address
from typing import Literal

from fireyard.model.address_space import AddressSpace
from fireyard.model.credentials import covers_port
from fireyard.model.destinations import Address, Destination, parse_destination
from fireyard.model.egress_rules import WEB_PORTS, EgressRules, Verdict
from fireyard.model.gateway import GATEWAY_ADDRESS, EgressSettings

_NEEDS_A_NAME = "a rule for a name admits only HTTP, or TLS that gives the name"


@dataclass(frozen=True)
class SniffedProtocol:
    """The protocol and the TLS server name that a connection's first bytes show."""

    protocol: Literal["tcp", "tls", "http"] = "tcp"
    server_name: str | None = None


class Action(Enum):
    """Relay the bytes unread, proxy the connection as HTTP, or deny the connection."""

    PASS = auto()
    INSPECT = auto()
    DENY = auto()


@dataclass(frozen=True)
class Route:
    """The action for a connection, and the rule that caused the action."""

    action: Action
    rule: str = ""


class Router:
    """Applies one sandbox's network policy, within its organisation's maximum policy."""

    def __init__(self, settings: EgressSettings, space: AddressSpace) -> None:
        self.credentials = settings.credentials
        self._space = space
        self._masks_every_host = settings.masks_every_host
        self._masked: dict[str, list[Destination]] = {}
        own_hosts = (host for binding in settings.credentials for host in binding.hosts)
        for masked in map(parse_destination, {*own_hosts, *settings.masked_hosts}):
            self._masked.setdefault(str(masked.host), []).append(masked)
        self._rules = [EgressRules(settings.policy)]
        if settings.ceiling:
            self._rules.append(EgressRules(settings.ceiling, "the organisation's maximum policy"))

    def evaluate(self, host: str | Address, port: int | None) -> Verdict:
        """Return whether every policy allows the destination, with the deciding rule."""
        if reason := self._space.find_bar(host):
            return Verdict(False, reason)
        verdicts = [rules.judge(host, port) for rules in self._rules]
        return next((verdict for verdict in verdicts if not verdict.is_allowed), verdicts[0])

    def find_denial_reason(self, host: str | Address, port: int | None) -> str | None:
        """Return the rule that explicitly denies the destination, if any.

        Such a rule overrides an allow rule: a denied address stays denied under an allowed name.
        """
        denials = (rules.find_denial(host, port) for rules in self._rules)
        return self._space.find_bar(host) or next((d.rule for d in denials if d), None)

    def route(self, address: IPv4Address, port: int, sniffed: SniffedProtocol) -> Route:
        """Decide how to serve a connection that the guest made to `address`."""
        by_address = self.evaluate(address, port)
        if name := sniffed.server_name:
            return self._route_named(name, address, port, by_address)
        checks_names = self._checks_names(address, port)
        if sniffed.protocol == "http" and (checks_names or not by_address.is_allowed):
            return Route(Action.INSPECT)
        if not by_address.is_allowed:
            return Route(Action.DENY, self._explain_nameless(address, port, by_address))
        if checks_names and port in WEB_PORTS:
            return Route(Action.DENY, "names are denied on this port, and the client sent no name")
        return Route(Action.PASS, by_address.rule)

    def expects_http(self, port: int) -> bool:
        """Return whether a client on this port probably speaks HTTP, and so speaks first."""
        return port in WEB_PORTS or any(rules.allows_names(port) for rules in self._rules)

    def is_masked(self, name: str) -> bool:
        """Return whether the host may know a credential, and so could echo it on any port."""
        return self._masks_every_host or bool(self._masked_entries(name))

    def _masked_entries(self, name: str) -> list[Destination]:
        if not self._masked:
            return []
        wildcards = (f"*{name[at:]}" for at, character in enumerate(name) if character == ".")
        return [entry for key in (name, *wildcards) for entry in self._masked.get(key, ())]

    def _takes_credentials(self, name: str, port: int) -> bool:
        if self._masks_every_host and port in WEB_PORTS:
            return True
        return any(covers_port(entry, port) for entry in self._masked_entries(name))

    def _route_named(
        self, name: str, address: IPv4Address, port: int, by_address: Verdict
    ) -> Route:
        by_name = self.evaluate(name, port)
        if not by_address.is_allowed:
            return Route(Action.INSPECT if by_name.is_allowed else Action.DENY, by_name.rule)
        if reason := self.find_denial_reason(name, port):
            return Route(Action.DENY, reason)
        is_checked = port in WEB_PORTS and self._checks_names(address, port)
        if is_checked or (by_name.is_allowed and self._takes_credentials(name, port)):
            return Route(Action.INSPECT)
        return Route(Action.PASS, by_address.rule)

    def _checks_names(self, address: IPv4Address, port: int) -> bool:
        """Whether a denied name could be reached at this address, which no entry itself allows."""
        return any(
            rules.denies_names(port) and not rules.find_allowance(address, port)
            for rules in self._rules
        )

    def _explain_nameless(self, address: IPv4Address, port: int, by_address: Verdict) -> str:
        if str(address) == GATEWAY_ADDRESS:
            return f"{address} is the gateway's answer for a name that the sandbox may not reach"
        if self.find_denial_reason(address, port) or not self._rules[0].allows_names(None):
            return by_address.rule
        return f"{by_address.rule}; {_NEEDS_A_NAME}"
