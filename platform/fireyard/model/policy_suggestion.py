"""Finding a small policy that would have allowed everything that a sandbox tried."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address
from itertools import takewhile

from fireyard.model import limits
from fireyard.model.address_space import AddressSpace
from fireyard.model.destinations import parse_host
from fireyard.model.gateway import GATEWAY_ADDRESS
from fireyard.model.network import RECORDED_CHARACTERS, EgressDecision, NetworkPolicy
from fireyard.model.policy_entries import METHODS, WEB_PORTS, normalise_entry
from fireyard.model.request_paths import RequestPath, parse_prefix


def suggest_policy(decisions: Iterable[EgressDecision], space: AddressSpace) -> NetworkPolicy:
    """Return a policy with, for each host and method, the longest prefix of all its paths.

    A host whose requests were never seen, because the connection was denied or not inspected, gets
    a plain entry. Destinations that no policy can allow are left out.
    """
    paths: defaultdict[tuple[str, str], list[list[str]]] = defaultdict(list)
    plain, looked_up, last_denied_name = set[str](), set[str](), None
    for decision in decisions:
        host: str | None = decision.host
        if decision.protocol == "dns":
            looked_up.add(decision.host)
            last_denied_name = last_denied_name if decision.is_allowed else host
            continue
        if host == GATEWAY_ADDRESS:  # A denied name resolves to this address.
            host = last_denied_name
        if host is None or not _is_reachable(host, space):
            continue
        is_web = decision.port in WEB_PORTS and decision.protocol != "tcp" and not _is_address(host)
        place = host if is_web else f"{host}:{decision.port}"
        if decision.method in METHODS and decision.path and not _is_address(host):
            paths[place, decision.method].append(_usable_segments(decision.path))
        else:
            plain.add(place)
    if any(_is_address(place.partition(":")[0]) for place in plain):  # Its name must resolve.
        used = {place.partition(":")[0] for place in (*plain, *(place for place, _ in paths))}
        plain |= {name for name in looked_up - used if _is_reachable(name, space)}
    methods: defaultdict[str, list[str]] = defaultdict(list)
    for (place, method), seen in paths.items():
        if place not in plain:
            methods["/".join([place, *_common_segments(seen)])].append(method)
    entries = [*plain, *(f"{','.join(names)} {place}" for place, names in methods.items())]
    allow = sorted(map(normalise_entry, entries), key=lambda entry: entry.split()[::-1])
    return NetworkPolicy(mode="allowlist" if allow else "none", allow=allow)


def _common_segments(paths: list[list[str]]) -> list[str]:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*paths, strict=False))
    return [column[0] for column in columns]


def _usable_segments(path: str) -> list[str]:
    """Return the first segments of a path, as far as a rule with those segments matches it."""
    if len(path) >= RECORDED_CHARACTERS:  # The rest, which was not recorded, may be uncertain.
        return []
    segments = path.split("/")[1 : limits.RULE_PATH_SEGMENTS + 1]
    while segments:
        with suppress(ValueError):
            prefix = "/" + "/".join(segments)
            is_short = len(prefix) <= limits.DESTINATION_CHARACTERS // 2
            if is_short and all(segments) and RequestPath(path).is_under(parse_prefix(prefix)):
                break
        segments.pop()
    return segments


def _is_reachable(host: str, space: AddressSpace) -> bool:
    try:
        return space.find_bar(parse_host(host)) is None
    except ValueError:
        return False


def _is_address(host: str) -> bool:
    return isinstance(parse_host(host), IPv4Address)
