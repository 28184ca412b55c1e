"""Decide whether to pass, inspect, relay or deny a connection, as a pure function of the settings.

A rule for an address lets bytes through unread. A rule for a name cannot, because one address
serves many names and the guest chooses which name it claims. For those connections, the address
that the guest dialled is ignored, and the gateway resolves the name itself.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from ipaddress import IPv4Address
from typing import Literal

from fireyard.model.address_space import AddressSpace
from fireyard.model.credentials import ports_of
from fireyard.model.destinations import Address, Destination, parse_destination
from fireyard.model.egress_rules import EgressRules, Verdict
from fireyard.model.entry_index import patterns_of
from fireyard.model.gateway import GATEWAY_ADDRESS, EgressSettings
from fireyard.model.policy_entries import WEB_PORTS, WebRequest

_NEEDS_A_NAME = "a name with no port admits only HTTP, or TLS that gives the name"


@dataclass(frozen=True)
class SniffedProtocol:
    """The protocol and the TLS server name that a connection's first bytes show."""

    protocol: Literal["tcp", "tls", "http"] = "tcp"
    server_name: str | None = None


class Action(Enum):
    """What to do with a connection."""

    PASS = auto()
    """Copy the bytes unread."""
    INSPECT = auto()
    """Proxy the connection as HTTP."""
    RELAY = auto()
    """Copy the bytes, unless they turn out to be HTTP or TLS."""
    DENY = auto()


@dataclass(frozen=True)
class Route:
    """The action for a connection, and the rule that caused the action."""

    action: Action
    rule: str = ""
    name: str | None = None
    """The name to connect to, instead of the address that the guest dialled."""

    @property
    def copies_bytes(self) -> bool:
        """Whether the gateway joins the guest to one connection that it does not parse."""
        return self.action in (Action.PASS, Action.RELAY)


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
        policy, ceiling = settings.policies
        self.ask_seconds = (policy if policy.ask else ceiling or policy).ask_seconds
        self._rules = [EgressRules(policy)]
        if ceiling:
            self._rules.append(EgressRules(ceiling, "the organisation's maximum policy"))

    def evaluate(
        self, host: str | Address, port: int | None, request: WebRequest | None = None
    ) -> Verdict:
        """Return whether every policy allows the destination or request, with the deciding rule."""
        if reason := self._space.find_bar(host):
            return Verdict(False, reason)
        verdicts = [rules.judge(host, port, request) for rules in self._rules]
        return min(verdicts, key=lambda verdict: (verdict.is_allowed, not verdict.needs_approval))

    def find_denial_reason(self, host: str | Address, port: int | None) -> str | None:
        """Return the rule that explicitly denies the destination, if any.

        Such a rule overrides an allow rule: a denied address stays denied under an allowed name.
        """
        denials = (rules.find_denial(host, port) for rules in self._rules)
        return self._space.find_bar(host) or next((d.rule for d in denials if d), None)

    def route(
        self, address: IPv4Address, port: int, sniffed: SniffedProtocol, names: Iterable[str] = ()
    ) -> Route:
        """Decide how to serve a connection to `address`, to which `names` are known to resolve."""
        by_address = self.evaluate(address, port)
        if name := sniffed.server_name:
            return self._route_named(name, address, port, by_address)
        checks_names = self._checks_names(address, port)
        if sniffed.protocol == "http" and (checks_names or not by_address.is_allowed):
            return Route(Action.INSPECT)
        if by_address.is_allowed and not self._needs_name(address, port):
            return Route(Action.PASS, by_address.rule)
        for name in names if sniffed.protocol == "tcp" else ():
            if route := self.find_relay(name, address, port):
                return route
        if by_address.is_allowed:
            return Route(Action.DENY, "names are denied on this port, and the client sent no name")
        return Route(Action.DENY, self._explain_nameless(address, port, by_address))

    def find_relay(self, name: str, address: IPv4Address, port: int) -> Route | None:
        """Return the route for a protocol other than HTTP, if every policy allows that."""
        if self.find_denial_reason(name, port) or self._takes_credentials(name, port):
            return None
        verdicts = [rules.find_relay(name, port) for rules in self._rules]
        for rules, verdict in zip(self._rules, verdicts, strict=True):
            is_allowed = verdict or rules.judge(address, port).is_allowed
            if not is_allowed or rules.holds_everything_for(name, port):
                return None
        return next((Route(Action.RELAY, it.rule, name) for it in verdicts if it), None)

    def list_relayed_hosts(self, port: int) -> list[str]:
        """Return the names and wildcards for which `find_relay` may have a route."""
        return [host for rules in self._rules for host in rules.list_relayed_hosts(port)]

    def expects_http(self, port: int) -> bool:
        """Return whether a client on this port probably speaks HTTP, and so speaks first."""
        return port in WEB_PORTS or any(rules.allows_names(port) for rules in self._rules)

    def is_masked(self, name: str) -> bool:
        """Return whether the host may know a credential, and so could echo it on any port."""
        return self._masks_every_host or bool(self._masked_entries(name))

    def _masked_entries(self, name: str) -> list[Destination]:
        if not self._masked:
            return []
        return [entry for key in patterns_of(name) for entry in self._masked.get(key, ())]

    def _takes_credentials(self, name: str, port: int) -> bool:
        if self._masks_every_host and port in WEB_PORTS:
            return True
        return any(port in ports_of(entry) for entry in self._masked_entries(name))

    def _route_named(
        self, name: str, address: IPv4Address, port: int, by_address: Verdict
    ) -> Route:
        by_name = self.evaluate(name, port)
        if by_name.is_allowed and (passed := self._rules[0].find_passthrough(name, port)):
            return self._route_passthrough(name, port, passed)
        if not by_address.is_allowed:
            return Route(Action.INSPECT if by_name.is_allowed else Action.DENY, by_name.rule)
        if reason := self.find_denial_reason(name, port):
            return Route(Action.DENY, reason)
        if (
            self._needs_name(address, port)
            or any(rules.screens_requests(name, port) for rules in self._rules)
            or (by_name.is_allowed and self._takes_credentials(name, port))
        ):
            return Route(Action.INSPECT)
        return Route(Action.PASS, by_address.rule)

    def _route_passthrough(self, name: str, port: int, passed: Verdict) -> Route:
        """Unread TLS can carry a request for any name that shares the host's address."""
        if self._takes_credentials(name, port):
            cause = "the project has a credential for this host, whose replies must be masked"
        elif all(it.inspects_nothing or it.find_passthrough(name, port) for it in self._rules[1:]):
            return Route(Action.PASS, passed.rule, name)
        else:
            cause = "the organisation's maximum policy does not"
        return Route(Action.DENY, f"{passed.rule}, but {cause}")

    def _checks_names(self, address: IPv4Address, port: int) -> bool:
        """Whether a name that is denied or screened could be reached at this address.

        An entry that allows the address itself overrides the denial of a name, but no other rule.
        """
        return any(
            rules.screens_port(port)
            or (rules.denies_names(port) and not rules.find_allowance(address, port))
            for rules in self._rules
        )

    def _needs_name(self, address: IPv4Address, port: int) -> bool:
        """Whether nothing may pass unread, because the port is known to serve checked names."""
        if port in WEB_PORTS:
            return self._checks_names(address, port)
        return any(rules.screens_port(port) for rules in self._rules)

    def _explain_nameless(self, address: IPv4Address, port: int, by_address: Verdict) -> str:
        if str(address) == GATEWAY_ADDRESS:
            return f"{address} is the gateway's answer for a name that the sandbox may not reach"
        if self.find_denial_reason(address, port) or not self._rules[0].allows_names(None):
            return by_address.rule
        return f"{by_address.rule}; {_NEEDS_A_NAME}"
