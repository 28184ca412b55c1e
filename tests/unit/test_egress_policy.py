"""Policy matching, held to a second statement of the rules that shares no code with the first."""

from ipaddress import IPv4Address, IPv4Network, IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from fireyard.gateway.routing import Action, Router, SniffedProtocol
from fireyard.model.address_space import AddressSpace, check_openable
from fireyard.model.destinations import parse_destination, parse_host
from fireyard.model.egress_rules import EgressRules
from fireyard.model.gateway import EgressSettings
from fireyard.model.network import NetworkPolicy, SetNetwork

labels = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=0, max_size=2)
names = labels.map(lambda parts: ".".join([*parts, "b", "example"]))
addresses = st.integers(0, 15).map(lambda last: IPv4Address("203.0.113.0") + last)
ranges = st.tuples(addresses, st.integers(29, 32)).map(lambda at: IPv4Network(at, strict=False))
ports = st.sampled_from([22, 80, 443, 8000])
hosts = names | addresses
entries = st.tuples(names | names.map("*.{}".format) | ranges, st.none() | ports)
modes = st.sampled_from(["none", "allowlist", "internet"])
policies = st.tuples(modes, st.lists(entries, max_size=3), st.lists(entries, max_size=2))
sniffed_protocols = st.builds(SniffedProtocol, st.just("tls"), st.none() | names) | st.builds(
    SniffedProtocol, st.sampled_from(["tcp", "http"])
)


def written(policy):
    mode, *lists = policy
    allow, deny = ([f"{host}:{port}" if port else str(host) for host, port in of] for of in lists)
    return NetworkPolicy(mode=mode, allow=allow, deny=deny)


def matches(pattern, host):
    if isinstance(pattern, str) != isinstance(host, str):
        return False
    if not isinstance(pattern, str):
        return host in list(pattern)
    wanted, given_labels = pattern.split(".")[::-1], host.split(".")[::-1]
    if wanted[-1] == "*":
        return len(given_labels) >= len(wanted) and given_labels[: len(wanted) - 1] == wanted[:-1]
    return wanted == given_labels


def is_allowed(policy, host, port):
    mode, allow, deny = policy
    if mode == "none" or any(matches(p, host) and on in (None, port) for p, on in deny):
        return False
    is_usual = port in (80, 443) or not isinstance(host, str)
    return mode == "internet" or any(
        matches(pattern, host) and (on == port if on else is_usual) for pattern, on in allow
    )


def router(policy, ceiling=None, space=None):
    settings = EgressSettings(
        version=1,
        policy=written(policy),
        ceiling=ceiling and written(ceiling),
        credentials=[],
        key="",
    )
    return Router(settings, space or AddressSpace())


@given(policies, st.none() | policies, hosts, ports)
def test_a_host_is_allowed_exactly_when_both_policy_and_ceiling_allow_it(
    policy, ceiling, host, port
):
    expected = all(is_allowed(each, host, port) for each in filter(None, (policy, ceiling)))

    assert router(policy, ceiling).evaluate(host, port).is_allowed == expected


@given(policies, names)
def test_a_name_resolves_if_it_can_be_reached_and_only_if_something_allows_it(policy, name):
    resolves = router(policy).evaluate(name, None).is_allowed

    assert resolves >= any(is_allowed(policy, name, port) for port in (22, 80, 443, 8000))
    assert resolves <= (policy[0] == "internet" or any(matches(p, name) for p, _ in policy[1]))


@given(policies, addresses, ports, sniffed_protocols)
def test_bytes_pass_unread_only_to_an_allowed_address_under_no_denied_name(
    policy, address, port, sniffed
):
    if router(policy).route(address, port, sniffed).action == Action.PASS:
        assert is_allowed(policy, address, port)
        assert not sniffed.server_name or is_allowed(
            ("internet", [], policy[2]), sniffed.server_name, port
        )


@given(policies, policies, hosts, ports)
def test_a_policy_is_refused_for_no_entry_that_its_ceiling_allows_whole(
    policy, ceiling, host, port
):
    single = ("allowlist", [(host, port)], [])
    rules = EgressRules(written(ceiling if ceiling[0] != "none" else ("none", [], [])))

    assert (rules.find_excess(written(single)) is None) == is_allowed(ceiling, host, port)
    assert rules.find_excess(written(("none", [], policy[2]))) is None


@given(st.ip_addresses(v=4))
def test_only_public_addresses_are_ever_up_to_a_policy(address):
    is_test_host = any(
        address in IPv4Network(f"{n}.0/24") for n in ("192.0.2", "198.51.100", "203.0.113")
    )
    is_public = (address.is_global and not address.is_multicast) or is_test_host

    assert (AddressSpace().find_bar(address) is None) == (
        is_public and address not in IPv4Network("192.0.0.0/24")
    )


@pytest.mark.parametrize(
    "spelling",
    [
        "169.254.169.254",
        "[::ffff:169.254.169.254]",
        "[::ffff:a9fe:a9fe]",
        "[::a9fe:a9fe]",
        "[64:ff9b::a9fe:a9fe]",
        "[2002:a9fe:a9fe::]",
        "[fd00:ec2::254]",
        "169.254.170.23",
    ],
)
def test_no_policy_or_setting_opens_the_metadata_service(spelling):
    everything = ("internet", [("0.0.0.0/0", None), ("::/0", None)], [])
    space = AddressSpace(opened=[IPv4Network("0.0.0.0/0")])

    assert not router(everything, space=space).evaluate(parse_host(spelling), 80).is_allowed
    with pytest.raises(ValueError, match="is not within"):
        check_openable(IPv4Network("169.254.0.0/16"))


@given(st.ip_addresses(v=6))
def test_an_ipv6_address_is_barred_or_read_as_the_ipv4_one_that_it_spells(address):
    host = parse_host(f"[{address}]")

    assert (
        AddressSpace().find_bar(host)
        if isinstance(host, IPv6Address)
        else host == address.ipv4_mapped
    )


@pytest.mark.parametrize(
    "spelling", ["2852039166", "0xa9fea9fe", "169.254.43518", "0251.0376.0251.0376"]
)
def test_a_number_is_never_taken_for_a_name(spelling):
    with pytest.raises(ValueError, match="not an address"):
        parse_host(spelling)


@pytest.mark.parametrize(
    ("entry", "normal"),
    [
        (" API.Example.COM. ", "api.example.com"),
        ("\ufeffexample.com\r\n", "example.com"),
        ("*.Bücher.example:8443", "*.xn--bcher-kva.example:8443"),
        ("bu\u0308cher\u3002example", "xn--bcher-kva.example"),
        ("faß.example", "xn--fa-hia.example"),
        ("PyPI", "pypi"),
        ("192.0.2.1/32:1-65535", "192.0.2.1:1-65535"),
        ("::ffff:192.0.2.0/120", "192.0.2.0/24"),
        ("[2001:DB8::0:1]:443", "[2001:db8::1]:443"),
    ],
)
def test_an_entry_has_one_spelling(entry, normal):
    assert SetNetwork(allow=[entry, normal]).allow == [normal]


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ("https://pypi.org/simple/", "this is a URL. Write only its host: 'pypi.org'"),
        ("10.1.2.3/8", "Write 10.0.0.0/8 or 10.1.2.3"),
        ("*", "set the mode to `internet`"),
        ("api.*.example.com", "not a host name"),
        ("a.example, b.example", "not a host name"),
        ("example.com:0", "not a port"),
        ("pipy", "nor a preset"),
        ("", "not a host name"),
    ],
)
def test_a_wrong_entry_is_told_what_to_write(entry, advice):
    with pytest.raises(ValidationError) as refusal:
        SetNetwork(allow=[entry])

    assert advice in refusal.value.errors()[0]["msg"]


@given(st.text() | st.from_regex(r"[*a-cA-C0-9.:/\[\]ü-]{1,12}", fullmatch=True))
def test_any_text_is_refused_or_reads_the_same_once_it_is_stored(text):
    try:
        destination = parse_destination(text)
    except ValueError:
        return
    assert parse_destination(str(destination)) == destination
