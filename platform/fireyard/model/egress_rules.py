"""Evaluation of network policies. The control plane checks settings, and gateways check traffic."""

from dataclasses import dataclass
from itertools import chain

from fireyard.model.destinations import EVERY_PORT, Address, share_a_port
from fireyard.model.entry_index import EntryIndex
from fireyard.model.network import NetworkPolicy
from fireyard.model.policy_entries import WEB_PORTS, Entry, WebRequest, expand, expand_passthrough
from fireyard.model.request_paths import covers, overlap

_NAMED_ENTRIES = 3


@dataclass(frozen=True)
class Verdict:
    """Whether a destination is allowed, and the rule that decided, in words for the user."""

    is_allowed: bool
    rule: str
    needs_approval: bool = False
    """Whether a person must also allow the request. For a host: every request to the host."""


class EgressRules:
    """A parsed network policy. `owner` is how a verdict's rule refers to the policy."""

    def __init__(self, policy: NetworkPolicy, owner: str = "the sandbox's policy") -> None:
        self._mode = policy.mode
        self._owner = owner
        self._allow = EntryIndex(expand(policy.allow))
        self._deny = EntryIndex(expand(policy.deny))
        self._ask = EntryIndex(expand(policy.ask))
        self._passthrough = EntryIndex(expand_passthrough(policy.passthrough))
        screening = [*(it for it in self._deny.entries if it.is_for_requests), *self._ask.entries]
        self._screened_ports = {it.destination.ports or WEB_PORTS for it in screening}

    def judge(
        self, host: str | Address, port: int | None, request: WebRequest | None = None
    ) -> Verdict:
        """Decide on a request. With no request, decide whether any traffic may go to the host.

        A `port` of None stands for any port.
        """
        if self._mode == "none":
            return Verdict(False, f"{self._owner} has the mode `none`")
        if denial := self.find_denial(host, port, request):
            return denial
        allowance = self.find_allowance(host, port, request)
        if allowance is None and self._mode == "internet":
            allowance = Verdict(True, f"{self._owner} has the mode `internet`")
        if request or not allowance:
            for entry in self._ask.for_host(host, request):
                ports = entry.denied_ports if allowance else entry.allowed_ports
                if (port is None or port in ports) and (not request or entry.may_match(request)):
                    return Verdict(True, f"{self._owner} asks about `{entry.written}`", True)
        return allowance or Verdict(False, self._explain_omission(host))

    def find_denial(
        self, host: str | Address, port: int | None, request: WebRequest | None = None
    ) -> Verdict | None:
        """Return the verdict of a `deny` entry for the request, or else for all of the host."""
        for entry in self._deny.for_host(host, request):
            ports = entry.denied_ports
            if (port in ports if port else ports == EVERY_PORT) and (
                entry.may_match(request) if request else not entry.is_for_requests
            ):
                return Verdict(False, f"{self._owner} denies `{entry.written}`")
        return None

    def find_allowance(
        self, host: str | Address, port: int | None, request: WebRequest | None = None
    ) -> Verdict | None:
        """Return the verdict of an entry that allows the request, or else any of the host."""
        for entry in chain(self._allow.for_host(host, request), self._passthrough.for_host(host)):
            if (port is None or port in entry.allowed_ports) and (
                request is None or entry.surely_matches(request)
            ):
                return Verdict(True, f"{self._owner} allows `{entry.written}`")
        return None

    def find_relay(self, name: str, port: int) -> Verdict | None:
        """Return the verdict of an entry that names this port, and so allows other protocols."""
        for entry in self._allow.for_host(name):
            if _is_for_any_protocol(entry, port):
                return Verdict(True, f"{self._owner} allows `{entry.written}`")
        return None

    def list_relayed_hosts(self, port: int) -> list[str]:
        """Return the names and wildcards that `find_relay` accepts on this port."""
        found = (it for it in self._allow.entries if _is_for_any_protocol(it, port))
        return [str(entry.destination.host) for entry in found]

    def find_passthrough(self, name: str, port: int) -> Verdict | None:
        """Return the verdict of an entry that exempts the name's TLS from inspection."""
        for entry in self._passthrough.for_host(name):
            if port in entry.allowed_ports:
                return Verdict(True, f"{self._owner} passes `{entry.written}` through")
        return None

    def holds_everything_for(self, name: str, port: int) -> bool:
        """Return whether an `ask` entry with no method or path applies, which nothing may evade."""
        asked = self._ask.for_host(name)
        return any(port in entry.denied_ports and not entry.is_for_requests for entry in asked)

    def screens_requests(self, name: str, port: int) -> bool:
        """Return whether a `deny` or `ask` entry must see each request for the name."""
        denied = (entry for entry in self._deny.for_host(name) if entry.is_for_requests)
        return any(port in entry.denied_ports for entry in chain(denied, self._ask.for_host(name)))

    def screens_port(self, port: int) -> bool:
        """Return whether such an entry is about this port, for whatever name."""
        return any(port in ports for ports in self._screened_ports)

    def allows_names(self, port: int | None) -> bool:
        """Return whether any entry that grants `port` is a host name, not an address."""
        granting = chain(self._allow.entries, self._ask.entries, self._passthrough.entries)
        return any(it.is_name and (port is None or port in it.allowed_ports) for it in granting)

    def denies_names(self, port: int) -> bool:
        """Return whether any `deny` entry for `port` is a host name, not an address."""
        return any(entry.is_name and port in entry.denied_ports for entry in self._deny.entries)

    @property
    def inspects_nothing(self) -> bool:
        """Whether the policy lets all TLS to public addresses pass, whichever name it carries."""
        names = any(entry.is_name for entry in self._deny.entries)
        return self._mode == "internet" and not (names or self._ask.entries)

    def find_excess(self, asked: NetworkPolicy) -> str | None:
        """Treat these rules as a maximum policy, and name the first part of `asked` beyond it.

        Return None if every entry of `asked` is at least partly allowed.
        """
        if asked.mode == "internet" and self._mode != "internet":
            return "the mode `internet`"
        offered = [*self._allow.entries, *self._ask.entries, *self._passthrough.entries]
        for entry in expand([*asked.allow, *asked.ask]):
            is_denied = any(_denies_all_of(ours, entry) for ours in self._deny.entries)
            is_offered = self._mode == "internet" or any(_offers(ours, entry) for ours in offered)
            if is_denied or not is_offered:
                return f"`{entry.written}`"
        for entry in expand_passthrough(asked.passthrough):
            passed = self._passthrough.entries
            if not (self.inspects_nothing or any(_offers(ours, entry) for ours in passed)):
                return f"the pass-through of `{entry.written}`"
        return None

    def _explain_omission(self, host: str | Address) -> str:
        related = list(dict.fromkeys(f"`{entry.written}`" for entry in self._allow.for_host(host)))
        if not any(entry.is_for_requests for entry in self._allow.for_host(host)):
            return f"no entry of {self._owner} allows it"
        named = ", ".join(related[:_NAMED_ENTRIES]) + " and others" * (
            len(related) > _NAMED_ENTRIES
        )
        return f"{self._owner} allows only {named} for this host"


def _is_for_any_protocol(entry: Entry, port: int) -> bool:
    return entry.is_name and not entry.is_for_requests and port in (entry.destination.ports or ())


def _denies_all_of(ours: Entry, asked: Entry) -> bool:
    ports = asked.allowed_ports
    return (
        ours.destination.covers(asked.destination)
        and ports[0] in ours.denied_ports
        and ports[-1] in ours.denied_ports
        and (not ours.methods or (bool(asked.methods) and asked.methods <= ours.methods))
        and covers(ours.prefix, asked.prefix)
    )


def _offers(ours: Entry, asked: Entry) -> bool:
    return (
        ours.destination.covers(asked.destination)
        and share_a_port(ours.allowed_ports, asked.allowed_ports)
        and (not (ours.methods and asked.methods) or bool(ours.methods & asked.methods))
        and overlap(ours.prefix, asked.prefix)
    )
