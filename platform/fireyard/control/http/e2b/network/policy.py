"""Pure functions that translate E2B's network options to a network policy."""

from collections.abc import Iterator
from ipaddress import IPv4Network, ip_network
from typing import Annotated

from pydantic import Field

from fireyard.control.egress.policy_checks import require_within
from fireyard.control.http.e2b.common.wire import Body, Unsupported, invalid, only, translating
from fireyard.control.http.e2b.network.header_rules import Rules
from fireyard.model import limits
from fireyard.model.destinations import Network
from fireyard.model.egress_rules import EgressRules
from fireyard.model.network import NetworkPolicy, SetNetwork

_EVERYWHERE = IPv4Network("0.0.0.0/0")
_Entry = Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=limits.DESTINATION_CHARACTERS)]
_Entries = Annotated[list[_Entry], Field(max_length=limits.POLICY_ENTRIES)]


class Egress(Body):
    """E2B's options for outbound traffic."""

    allow_out: _Entries = []
    deny_out: _Entries = []
    rules: Rules = {}
    dns_servers: Annotated[list[str] | None, only([])] = None
    egress_proxy: Unsupported = None


class NetworkOptions(Egress):
    """The network options of a new sandbox."""

    allow_public_traffic: bool | None = None
    mask_request_host: Annotated[str, Field(pattern=r"^[!-~]{0,255}$")] | None = None
    expose_localhost_ports: Annotated[bool | None, only(True)] = None
    https_ports: Unsupported = None


class NetworkChange(Egress):
    """A request to replace a sandbox's options for outbound traffic."""

    allow_internet_access: bool = Field(True, alias="allow_internet_access")


def to_policy(options: Egress, has_internet: bool, maximum: NetworkPolicy | None) -> SetNetwork:
    """Translate E2B's options to a policy that stays within the maximum network policy.

    In E2B, traffic is allowed unless it is denied, and `allowOut` takes precedence over `denyOut`.
    """
    denied = [_range_of(entry) or _not_a_range(entry) for entry in options.deny_out]
    ranges = [found for entry in options.allow_out if (found := _range_of(entry))]
    names = [entry for entry in options.allow_out if _range_of(entry) is None]
    with translating("network"):
        allowed = SetNetwork(allow=[*map(str, ranges), *names])
        named = [entry for entry in allowed.allow if entry != str(_EVERYWHERE)]
        require_within(maximum, NetworkPolicy(allow=named), "network.allowOut")
        if _EVERYWHERE in ranges:
            return _all_under(maximum, [])
        if _EVERYWHERE in denied or not has_internet:
            return allowed if allowed.allow else SetNetwork(mode="none")
        if names and denied:
            cause = f"a name can be allowed only against a denyOut of {_EVERYWHERE}, or of nothing"
            raise invalid("network.allowOut", cause)
        for excluded in ranges:
            denied = [part for whole in denied for part in _without(whole, excluded)]
            if len(denied) > limits.POLICY_ENTRIES:
                most = f"{limits.POLICY_ENTRIES} ranges"
                raise invalid("network.denyOut", f"without allowOut it comes to over {most}")
        return _all_under(maximum, list(map(str, denied)))


def _all_under(maximum: NetworkPolicy | None, deny: list[str]) -> SetNetwork:
    if maximum is None or maximum.mode == "internet":
        return SetNetwork(mode="internet", deny=deny)
    rules = EgressRules(maximum)
    allow = [e for e in maximum.allow if not rules.find_excess(NetworkPolicy(allow=[e]))]
    return SetNetwork(mode=maximum.mode, allow=allow, ask=maximum.ask, deny=deny)


def _without(whole: Network, excluded: Network) -> Iterator[Network]:
    if not whole.overlaps(excluded):
        yield whole
    elif whole.prefixlen < excluded.prefixlen:
        for half in whole.subnets():
            yield from _without(half, excluded)


def _range_of(entry: str) -> Network | None:
    try:
        return ip_network(entry.strip(), strict=False)
    except ValueError:
        return None


def _not_a_range(entry: str) -> Network:
    raise invalid("network.denyOut", f"{entry!r} is not an address or a range")
