"""Evaluation of network policies. The control plane checks settings, and gateways check traffic."""

from collections.abc import Iterable
from dataclasses import dataclass

from fireyard.model.destinations import EVERY_PORT, PRESETS, Address, Destination, parse_destination
from fireyard.model.network import NetworkPolicy

WEB_PORTS = (80, 443)


@dataclass(frozen=True)
class Verdict:
    """Whether a destination is allowed, and the rule that decided, in words for the user."""

    is_allowed: bool
    rule: str


@dataclass(frozen=True)
class _Entry:
    written: str
    destination: Destination

    @property
    def is_name(self) -> bool:
        return isinstance(self.destination.host, str)

    @property
    def denied_ports(self) -> range:
        return self.destination.ports or EVERY_PORT

    @property
    def allowed_ports(self) -> range | tuple[int, ...]:
        return self.destination.ports or (WEB_PORTS if self.is_name else EVERY_PORT)


class EgressRules:
    """A parsed network policy. `owner` is how a verdict's rule refers to the policy."""

    def __init__(self, policy: NetworkPolicy, owner: str = "the sandbox's policy") -> None:
        self._mode = policy.mode
        self._owner = owner
        self._allow = list(_expand(policy.allow))
        self._deny = list(_expand(policy.deny))

    def judge(self, host: str | Address, port: int | None) -> Verdict:
        """Decide whether `host` may be reached on `port`, or on any port if `port` is None."""
        if self._mode == "none":
            return Verdict(False, f"{self._owner} has the mode `none`")
        if denial := self.find_denial(host, port):
            return denial
        if allowance := self.find_allowance(host, port):
            return allowance
        if self._mode == "internet":
            return Verdict(True, f"{self._owner} has the mode `internet`")
        return Verdict(False, f"no entry of {self._owner} allows it")

    def find_denial(self, host: str | Address, port: int | None) -> Verdict | None:
        """Return the verdict of the first `deny` entry that matches, if any."""
        for entry in self._deny:
            ports = entry.denied_ports
            if entry.destination.holds(host) and (port in ports if port else ports == EVERY_PORT):
                return Verdict(False, f"{self._owner} denies `{entry.written}`")
        return None

    def find_allowance(self, host: str | Address, port: int | None) -> Verdict | None:
        """Return the verdict of the first `allow` entry that matches, if any."""
        for entry in self._allow:
            if entry.destination.holds(host) and (port is None or port in entry.allowed_ports):
                return Verdict(True, f"{self._owner} allows `{entry.written}`")
        return None

    def allows_names(self, port: int | None) -> bool:
        """Return whether any `allow` entry for `port` is a host name, not an address."""
        return any(
            entry.is_name and (port is None or port in entry.allowed_ports) for entry in self._allow
        )

    def denies_names(self, port: int) -> bool:
        """Return whether any `deny` entry for `port` is a host name, not an address."""
        return any(entry.is_name and port in entry.denied_ports for entry in self._deny)

    def find_excess(self, asked: NetworkPolicy) -> str | None:
        """Treat these rules as a maximum policy, and name the first part of `asked` beyond it.

        Return None if every entry of `asked` is at least partly allowed.
        """
        if asked.mode == "internet" and self._mode != "internet":
            return "the mode `internet`"
        for entry in _expand(asked.allow):
            is_denied = any(
                _covers(ours.destination, entry.destination)
                and all(port in ours.denied_ports for port in entry.allowed_ports)
                for ours in self._deny
            )
            is_offered = self._mode == "internet" or any(
                _covers(ours.destination, entry.destination)
                and any(port in ours.allowed_ports for port in entry.allowed_ports)
                for ours in self._allow
            )
            if is_denied or not is_offered:
                return f"`{entry.written}`"
        return None


def _expand(entries: list[str]) -> Iterable[_Entry]:
    for written in entries:
        for text in PRESETS.get(written, [written]):
            yield _Entry(written, parse_destination(text))


def _covers(wide: Destination, narrow: Destination) -> bool:
    if isinstance(narrow.host, str):
        return wide.holds(narrow.host)
    return wide.holds(narrow.host[0]) and wide.holds(narrow.host[-1])
