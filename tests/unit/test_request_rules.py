"""Entries with methods and paths, checked against servers that each read a path differently."""

import posixpath
import re
from datetime import UTC, datetime
from itertools import product
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from fireyard.cli.options import parse_network
from fireyard.gateway.inbound.other_protocols import HttpDetector
from fireyard.model.address_space import AddressSpace
from fireyard.model.credentials import Binding
from fireyard.model.egress_rules import EgressRules
from fireyard.model.network import EgressDecision, SetNetwork
from fireyard.model.policy_entries import WebRequest, expand
from fireyard.model.policy_suggestion import suggest_policy
from fireyard.model.request_paths import RequestPath

HOST = "api.test"
NAMES = st.sampled_from(["v1", "admin", "x"])
PIECES = st.sampled_from(
    [
        *("/", "/", "/", "/", "v1", "v1", "admin", "admin", "x", "ADMIN", ".", "..", ";", ";a=b"),
        *("%2f", "%2F", "%252f", "%2e", "%2e%2e", "%252e", "\\", "%5c", "%61dmin", "#", "%20"),
    ]
)
PATHS = st.lists(PIECES, max_size=8).map(lambda pieces: "/" + "".join(pieces))
PREFIXES = st.builds(
    lambda start, last: "/".join(["", *start, last]),
    st.lists(NAMES | st.just("*"), max_size=1),
    NAMES,
)


def as_servers_read(path):
    """Yield the segments that each of 96 imagined servers would route on."""
    for decodings, *habits in product(range(3), *[(False, True)] * 5):
        cuts_fragment, has_backslashes, drops_parameters, normalises, ignores_case = habits
        text = path.partition("#")[0] if cuts_fragment else path
        for _ in range(decodings):
            text = unquote(text)
        text = text.replace("\\", "/") if has_backslashes else text
        text = re.sub(";[^/]*", "", text) if drops_parameters else text
        text = posixpath.normpath("/" + text.lstrip("/")) if normalises else text
        yield [unquote(part) for part in (text.lower() if ignores_case else text).split("/")[1:]]


def is_under(segments, prefix):
    wanted = prefix.split("/")[1:]
    pairs = zip(wanted, segments, strict=False)
    return len(segments) >= len(wanted) and all(s and w in ("*", s) for w, s in pairs)


def judge(method, path, host=HOST, port=443, **policy):
    request = WebRequest(frozenset([method]), RequestPath(path))
    return EgressRules(SetNetwork(**policy).policy).judge(host, port, request)


@settings(max_examples=400)
@given(PREFIXES, PATHS | st.builds(str.__add__, PREFIXES, PATHS))
def test_no_server_reads_an_allowed_path_as_outside_its_prefix(prefix, path):
    binding = Binding(id="", name="", hosts=[HOST], path_prefix=prefix, methods=None, header="")

    is_allowed = judge("GET", path, allow=[HOST + prefix]).is_allowed

    assert binding.is_for(HOST, 443, "GET", path) == is_allowed
    assert not is_allowed or all(is_under(it, prefix) for it in as_servers_read(path))


@settings(max_examples=600)
@given(PREFIXES, PATHS)
def test_a_path_that_any_server_reads_as_inside_a_prefix_is_denied_or_held(prefix, path):
    if any(is_under(it, prefix) for it in as_servers_read(path)):
        assert not judge("GET", path, allow=[HOST], deny=[HOST + prefix]).is_allowed
        assert judge("GET", path, allow=[HOST], ask=[HOST + prefix]).needs_approval


@given(st.lists(PREFIXES, max_size=6), st.lists(NAMES, max_size=3))
def test_an_ordinary_path_matches_exactly_the_prefixes_that_it_is_under(prefixes, segments):
    entries, path = [HOST + prefix for prefix in prefixes], "/" + "/".join(segments)
    matches = any(is_under(segments, prefix) for prefix in prefixes)

    assert judge("GET", path, allow=entries).is_allowed == matches
    assert judge("GET", path, mode="internet", deny=entries).is_allowed != matches


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("head, get API.test/v1/", "GET,HEAD api.test/v1"),
        ("\ufeff POST\t*.api.test:8443/a/*/b \r", "POST *.api.test:8443/a/*/b"),
        ("api.test/", "api.test"),
        ("GitHub:Read", "github:read"),
        ("192.0.2.0/24:443", "192.0.2.0/24:443"),
        ("api.test/24", "api.test/24"),
    ],
)
def test_an_entry_is_stored_in_one_form(typed, stored):
    assert SetNetwork(allow=[typed]).allow == [stored]
    assert next(expand([stored])).written == stored


@pytest.mark.parametrize(
    ("policy", "advice"),
    [
        ({"allow": ["api.test/v1/*"]}, "Write the path as '/v1'"),
        ({"allow": ["api.test/v1?a=b"]}, "Write the path as '/v1'"),
        ({"allow": ["api.test/v1*"]}, "one whole segment"),
        ({"allow": ["api.test/a/../b"]}, "without `.`"),
        ({"allow": ["api.test//a"]}, "repeated slashes"),
        ({"allow": ["GETT api.test"]}, "'GETT' is not a method"),
        ({"allow": ["GET pypi"]}, "Write 'pypi:read'"),
        ({"allow": ["pypi:write"]}, "Write 'pypi' or 'pypi:read'"),
        ({"allow": ["GET https://me:pw@api.test/v1"]}, "Write only its host: 'api.test'"),
        ({"deny": ["POST 192.0.2.1"]}, "or only '192.0.2.1'"),
        ({"allow": ["192.0.2.1/v1"]}, "or only '192.0.2.1'"),
        ({"ask": ["192.0.2.1"]}, "write the host's name"),
        ({"mode": "none", "ask": [HOST]}, "use `allowlist`"),
        ({"passthrough": ["GET api.test"]}, "Write 'api.test'"),
        ({"passthrough": ["*.test"], "deny": ["POST api.test"]}, "would pass through unread"),
        ({"passthrough": [HOST], "ask": [HOST]}, "would pass through unread"),
    ],
)
def test_an_invalid_entry_is_rejected_with_its_corrected_form(policy, advice):
    with pytest.raises(ValidationError) as raised:
        SetNetwork(**policy)

    assert advice in raised.value.errors()[0]["msg"]


def test_the_command_line_keeps_the_commas_between_methods():
    policy = parse_network(None, ["pypi,GET,HEAD a.test/v1, b.test", "post c.test"], None)

    assert policy["allow"] == ["pypi", "GET,HEAD a.test/v1", "b.test", "post c.test"]


def test_a_deny_beats_an_ask_which_beats_an_allow_on_any_port():
    policy = {"allow": [f"{HOST}:8443"], "ask": [f"POST,PUT {HOST}"], "deny": [f"PUT {HOST}"]}

    verdicts = [judge(method, "/", port=8443, **policy) for method in ("GET", "post", "PUT")]

    assert [(it.is_allowed, it.needs_approval) for it in verdicts] == [
        (True, False),
        (True, True),
        (False, False),
    ]
    assert not judge("POST", "/", port=9000, **policy).is_allowed


@pytest.mark.parametrize(
    ("ceiling", "asked", "is_within"),
    [
        ({"allow": ["pypi:read"]}, {"allow": ["pypi"]}, True),
        ({"allow": ["pypi:read"]}, {"allow": ["POST pypi.org"]}, False),
        ({"allow": ["pypi:read"]}, {"ask": ["POST pypi.org"]}, False),
        ({"allow": ["a.test/v1"]}, {"allow": ["a.test/v2"]}, False),
        ({"allow": ["a.test/*/x"]}, {"allow": ["a.test/v2"]}, True),
        ({"mode": "internet", "deny": ["POST a.test"]}, {"allow": ["POST a.test/v1"]}, False),
        ({"mode": "internet", "deny": ["POST a.test"]}, {"allow": ["a.test"]}, True),
        ({"allow": ["a.test"]}, {"passthrough": ["a.test"]}, False),
        ({"passthrough": ["*.test"]}, {"passthrough": ["a.test"]}, True),
        ({"mode": "internet"}, {"passthrough": ["a.test"]}, True),
        ({"mode": "internet", "deny": ["b.test"]}, {"passthrough": ["a.test"]}, False),
    ],
)
def test_the_maximum_policy_rejects_what_it_could_never_allow(ceiling, asked, is_within):
    excess = EgressRules(SetNetwork(**ceiling).policy).find_excess(SetNetwork(**asked).policy)

    assert (excess is None) == is_within


def decision(protocol, host, port=None, method=None, path=None, is_allowed=True):
    facts = {"protocol": protocol, "host": host, "port": port, "method": method, "path": path}
    return EgressDecision(at=datetime.now(UTC), rule="", is_allowed=is_allowed, **facts)


def test_a_suggestion_is_as_narrow_as_the_traffic_shows():
    decisions = [
        decision("dns", "unused.test"),
        decision("https", HOST, 443, "GET", "/v1/a/1"),
        decision("https", HOST, 443, "GET", "/v1/b"),
        decision("https", HOST, 443, "HEAD", "/v1"),
        decision("https", HOST, 8443, "POST", "/jobs/7", is_allowed=False),
        decision("tls", "denied.test", 443, is_allowed=False),
        decision("dns", "db.test", is_allowed=False),
        decision("tcp", "192.0.0.1", 5432, is_allowed=False),
        decision("http", "169.254.7.7", 80, "GET", "/", is_allowed=False),
        decision("tcp", "*"),
    ]

    assert suggest_policy(decisions, AddressSpace()).allow == [
        "GET,HEAD api.test/v1",
        "POST api.test:8443/jobs/7",
        "db.test:5432",
        "denied.test",
    ]


@given(st.lists(st.tuples(st.sampled_from(["GET", "POST"]), PATHS), min_size=1, max_size=4))
def test_a_suggestion_allows_every_request_that_it_came_from(requests):
    decisions = [decision("https", HOST, 443, *request) for request in requests]

    allow = suggest_policy(decisions, AddressSpace()).allow

    assert all(judge(*request, allow=allow).is_allowed for request in requests)


def is_detected(stream, size):
    detector = HttpDetector()
    return any(detector.detects(stream[at : at + size]) for at in range(0, len(stream), size))


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_http_and_tls_are_detected_in_any_pieces_and_other_protocols_are_not(size):
    hidden = [
        *(b"\r\n\r\nGET / HTTP/1.1\r\n", b"get\t\t/\r\n", b"X1 a" + b"a" * 200 + b"  http/1.0"),
        *(b"PRI * HTTP/2.0\r\n", b"PROXY TCP4 ", b"\r\n\r\n\0\r\nQUIT\n"),
        *(b"\x16\x03\x01", b"\x15\x03\x03", b"\x80\x2e\x01\x03\x01"),
    ]
    others = [
        *(b"SSH-2.0-OpenSSH_9.2p1 Debian\r\n", b"\0\0\0\x08\x04\xd2\x16\x2f\x16\x03\x01"),
        *(
            b"*3\r\n$3\r\nSET\r\n$1\r\na\r\n$14\r\nGET / HTTP/1.1\r\n",
            b"EHLO me\r\n",
            b"get key\r\n",
        ),
    ]

    assert [stream for stream in hidden if not is_detected(stream, size)] == []
    assert [stream for stream in others if is_detected(stream, size)] == []
