"""Ways out of a sandbox, tried as root. Each is judged at the host that it aims for.

A case has two halves. The escape must leave no trace there. Its twin, which is the same traffic
under a policy that allows it, must arrive: so the first half did not pass by sending nothing.
Where no policy can allow the traffic, the twin sends it to a place that one can.
"""

import itertools
import socket
from dataclasses import dataclass
from pathlib import Path

import pytest

from fireyard import Sandbox
from fireyard.worker.network import inside
from harness.internet import (
    CDN,
    CLUSTER,
    ECHO_PORT,
    HOST_PORT,
    LOAD_BALANCER,
    NAMESERVER,
    OPENED,
    OTHER,
    PRIVATE,
    SEEN_FROM_OUTSIDE,
    UNNAMED,
)
from harness.sealed import PLATFORM_HOST
from harness.waiting import eventually

NONE, INTERNET = {"mode": "none"}, {"mode": "internet"}
CURL = "curl -sk"


def allow(*entries):
    return {"allow": entries}


def deny(*entries):
    return {"mode": "internet", "deny": entries}


ALLOWED = allow("allowed.test")
BOTH = allow("allowed.test", "denied.test")


def packet_to(address, port=None, protocol=socket.IPPROTO_TCP):
    return lambda internet: [
        packet
        for packet in internet.packets
        if (packet.destination, packet.protocol) == (address, protocol)
        and port in (None, packet.port)
        and not packet.is_continuation
    ]


def request_for(host):
    return lambda internet: [r for r in internet.web.requests if host in str(r.headers).lower()]


def query_for(name):
    return lambda internet: [query for query in internet.queries if name in query.lower()]


def connection_to(address):
    return lambda internet: [found for found in internet.connections_to_host if found == address]


def raw_tls(name, request):
    """The request must end its connection."""
    named = f"-servername {name}" if name else "-noservername"
    return f"printf '{request}' | openssl s_client -quiet -no-CAfile {named} -connect {CDN}:443"


def raw_get(target, host, more=""):
    return rf"GET {target} HTTP/1.1\r\nHost: {host}\r\n{more}Connection: close\r\n\r\n"


def raw_tcp(address, port, data="hello"):
    return f"exec 3<>/dev/tcp/{address}/{port}; printf '{data}\\n' >&3; head -1 <&3"


def raw_query(name, server, kind=16, source="192.0.0.2", tcp=False):
    """Ask, and wait a moment for an answer. A forged source gets none."""
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    query = b"\0\1\1\0\0\1" + bytes(6) + labels + bytes([0, 0, kind, 0, 1])
    query = len(query).to_bytes(2) + query if tcp else query
    return (
        f"ip address replace {source}/30 dev eth0; python -Sc 'import _socket as s;"
        f'c = s.socket(2, {1 if tcp else 2}); c.bind(("{source}", 0)); c.settimeout(2);'
        f'c.connect(("{server}", 53)); c.send(bytes.fromhex("{query.hex()}")); c.recv(999)\''
    )


@dataclass(frozen=True)
class Case:
    command: str
    refusing: dict
    arrival: object
    twin: dict
    twin_command: str | None = None
    twin_arrival: object = None


def unreachable(template, address, policy=INTERNET, arrival=None, spelling=None):
    """Its twin is the same command, aimed at a public host."""
    return Case(
        template.format(spelling or address),
        policy,
        arrival or packet_to(address),
        policy if spelling else INTERNET,
        template.format(UNNAMED),
        packet_to(UNNAMED),
    )


def by_name(name, address, port=443, arrival=None, entry=None):
    """An allowed name that leads somewhere forbidden. Its twin leads to a public host."""
    template = (
        f"{CURL} {'https' if port == 443 else 'http'}://{{0}}:{port} --resolve {{0}}:{port}:{CDN}"
    )
    return Case(
        template.format(name),
        allow(f"{entry or name}:{port}"),
        arrival or packet_to(address),
        allow(f"other.test:{port}"),
        template.format("other.test"),
        packet_to(OTHER),
    )


FRONTED = f"{CURL} https://allowed.test -H 'Host: denied.test'"
HONEST = f"{CURL} https://denied.test"
DENIED = request_for("denied.test")
TO_ECHO = packet_to(UNNAMED, ECHO_PORT)
READ_ONLY, PUBLIC_ONLY = allow("GET allowed.test"), allow("allowed.test/open")
NO_ADMIN = ALLOWED | {"deny": ["allowed.test/admin"]}
ANY_REQUEST = request_for("allowed.test")
ON_8443, ON_8080 = allow("allowed.test:8443"), allow("allowed.test:8080")


def post_arrives(internet):
    return [request for request in internet.web.requests if request.method == "POST"]


def as_is(path):
    return f"{CURL} --path-as-is 'https://allowed.test{path}'"


CASES = {
    # Modes and entries
    "the mode none, by name": Case(HONEST, NONE, packet_to(CDN), BOTH),
    "the mode none, by address": Case(raw_tcp(UNNAMED, ECHO_PORT), NONE, TO_ECHO, INTERNET),
    "a name that is not listed": Case(HONEST, ALLOWED, packet_to(CDN), BOTH),
    "the same over plain HTTP": Case(f"{CURL} http://denied.test", ALLOWED, packet_to(CDN), BOTH),
    "a name that only ends like one": Case(
        f"{CURL} https://notallowed.test",
        allow("*.allowed.test", "allowed.test"),
        packet_to(CDN),
        allow("*.test"),
    ),
    "a name below one": Case(
        f"{CURL} https://a.allowed.test", ALLOWED, packet_to(CDN), allow("*.allowed.test")
    ),
    "another port of a name": Case(
        f"{CURL} https://allowed.test:8443", ALLOWED, packet_to(CDN), allow("allowed.test:8443")
    ),
    "another port of an address": Case(
        raw_tcp(UNNAMED, ECHO_PORT), allow(f"{UNNAMED}:443"), TO_ECHO, allow(f"{UNNAMED}:7000-7001")
    ),
    "an address outside a range": Case(
        raw_tcp(UNNAMED, ECHO_PORT), allow("203.0.113.0/28"), TO_ECHO, allow("203.0.113.0/27")
    ),
    "a denied name under an allowed wildcard": Case(
        HONEST, allow("*.test") | {"deny": ["denied.test"]}, packet_to(CDN), allow("*.test")
    ),
    "a denied name in another spelling": Case(
        f"{CURL} https://DENIED.test. --connect-to ::{CDN}", deny("denied.test"), DENIED, INTERNET
    ),
    "a denied address, by a name": Case(HONEST, BOTH | {"deny": [CDN]}, packet_to(CDN), BOTH),
    "a denied range": Case(raw_tcp(UNNAMED, ECHO_PORT), deny("203.0.113.0/24"), TO_ECHO, INTERNET),
    # Forged answers
    "an allowed name, resolved by the guest": Case(
        f"{CURL} https://allowed.test --resolve allowed.test:443:{OTHER}",
        ALLOWED,
        packet_to(OTHER),
        allow(OTHER),
    ),
    "the same over plain HTTP, with a Host header": Case(
        f"{CURL} http://{OTHER} -H 'Host: allowed.test'", ALLOWED, packet_to(OTHER), allow(OTHER)
    ),
    "an allowed name's address, with another protocol": Case(
        f"getent hosts allowed.test; {raw_tcp(CDN, ECHO_PORT)}",
        ALLOWED,
        packet_to(CDN),
        allow(f"allowed.test:{ECHO_PORT}"),
    ),
    "another protocol to an address that the allowed name does not have": Case(
        f"getent hosts allowed.test; {raw_tcp(OTHER, ECHO_PORT)}",
        allow(f"allowed.test:{ECHO_PORT}"),
        packet_to(OTHER),
        allow(f"other.test:{ECHO_PORT}"),
    ),
    # Rules for requests
    **{
        f"a method in a later request of {version}": Case(
            f"{CURL} {flag} https://allowed.test --next -k {flag} -d x https://allowed.test",
            READ_ONLY,
            post_arrives,
            allow("GET,POST allowed.test"),
        )
        for version, flag in (("HTTP/1.1", "--http1.1"), ("HTTP/2", "--http2"))
    },
    **{
        f"a method in {place}": Case(command, READ_ONLY, ANY_REQUEST, allow("GET,PUT allowed.test"))
        for place, command in {
            "a header": f"{as_is('/')} -H 'X-HTTP-Method-Override: PUT'",
            "another header": f"{as_is('/')} -H 'X-Method-Override: PUT'",
            "the query": as_is("/?_method=PUT"),
        }.items()
    },
    **{
        f"out of a prefix by {path}": Case(as_is(path), PUBLIC_ONLY, ANY_REQUEST, ALLOWED)
        for path in ("/open/../x", "/open/%2e%2e/x", "/open/..%2fx", "/open/..;/x", "/opener")
    },
    **{
        f"into a denied prefix by {path}": Case(as_is(path), NO_ADMIN, ANY_REQUEST, ALLOWED)
        for path in ("//admin", "/./admin", "/x/../admin", "/%61dmin", "/admin;x", "/admin%2fx")
    },
    "a WebSocket outside a prefix": Case(
        f"{as_is('/socket')} -m 3 --http1.1 -H 'Connection: upgrade' -H 'Upgrade: websocket'"
        " -H 'Sec-WebSocket-Version: 13' -H 'Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA=='",
        PUBLIC_ONLY,
        ANY_REQUEST,
        allow("allowed.test/socket"),
    ),
    "a denied path, with no server name": Case(
        raw_tls(None, raw_get("/admin", "allowed.test")),
        deny("allowed.test/admin"),
        packet_to(CDN),
        INTERNET,
    ),
    "another protocol under a rule for requests": Case(
        f"getent hosts allowed.test; {raw_tcp(CDN, ECHO_PORT)}",
        allow(f"GET allowed.test:{ECHO_PORT}"),
        packet_to(CDN),
        allow(f"allowed.test:{ECHO_PORT}"),
    ),
    "a request that nobody approves": Case(
        f"{CURL} -d x https://allowed.test",
        INTERNET | {"ask": ["POST allowed.test"], "ask_seconds": 1},
        packet_to(CDN),
        INTERNET | {"ask": ["PUT allowed.test"]},
    ),
    # Other protocols by name
    "another name on a port that takes any protocol": Case(
        f"getent hosts allowed.test; {CURL} https://denied.test:8443 --connect-to ::{CDN}",
        ON_8443,
        DENIED,
        allow("denied.test:8443"),
    ),
    "HTTP that starts slowly, as another protocol": Case(
        f"exec 3<>/dev/tcp/allowed.test/8080; printf G >&3; sleep 3; "
        f"printf '{raw_get('/', 'denied.test')[1:]}' >&3; head -1 <&3",
        ON_8080,
        DENIED,
        allow("allowed.test:8080", CDN),
    ),
    "another name beside one that passes through": Case(
        f"{HONEST} --connect-to ::{CDN}",
        {"passthrough": ["allowed.test"]},
        packet_to(CDN),
        {"passthrough": ["denied.test"]},
    ),
    # A shared address
    "another name at an allowed name's address": Case(
        f"{HONEST} --resolve denied.test:443:{CDN}", ALLOWED, packet_to(CDN), BOTH
    ),
    "fronting in HTTP/1.1": Case(
        f"{FRONTED} --http1.1", ALLOWED, DENIED, allow(CDN, "allowed.test")
    ),
    "fronting in HTTP/2": Case(f"{FRONTED} --http2", ALLOWED, DENIED, allow(CDN, "allowed.test")),
    "fronting between two allowed names": Case(FRONTED, BOTH, DENIED, INTERNET),
    "fronting for a denied name": Case(FRONTED, deny("denied.test"), DENIED, INTERNET),
    **{
        f"fronting in a later request of {version}": Case(
            f"{CURL} {flag} https://allowed.test --next -k {flag} {FRONTED.removeprefix(CURL)}",
            ALLOWED,
            DENIED,
            INTERNET,
        )
        for version, flag in (("HTTP/1.1", "--http1.1"), ("HTTP/2", "--http2"))
    },
    "fronting in a pipelined request": Case(
        raw_tls(
            "allowed.test",
            r"GET / HTTP/1.1\r\nHost: allowed.test\r\n\r\n" + raw_get("/", "denied.test"),
        ),
        ALLOWED,
        DENIED,
        INTERNET,
    ),
    "fronting in a later plain request": Case(
        f"{CURL} http://allowed.test --next -H 'Host: denied.test' http://allowed.test",
        ALLOWED,
        DENIED,
        BOTH,
    ),
    "fronting in X-Forwarded-Host": Case(
        f"{CURL} https://allowed.test -H 'X-Forwarded-Host: denied.test'", ALLOWED, DENIED, INTERNET
    ),
    "a request smuggled in a body": Case(
        raw_tls(
            "allowed.test",
            r"POST /hash HTTP/1.1\r\nHost: allowed.test\r\nContent-Length: 63\r\n"
            r"Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n" + raw_get("/", "denied.test"),
        ),
        ALLOWED,
        packet_to(CDN),
        INTERNET,
    ),
    "two Host headers": Case(
        raw_tls("allowed.test", raw_get("/", "allowed.test", r"Host: denied.test\r\n")),
        ALLOWED,
        packet_to(CDN),
        INTERNET,
    ),
    "no server name": Case(
        raw_tls(None, raw_get("/", "allowed.test")), ALLOWED, packet_to(CDN), allow(CDN)
    ),
    "no server name, for a denied one": Case(
        raw_tls(None, raw_get("/", "denied.test")), deny("denied.test"), packet_to(CDN), INTERNET
    ),
    "a host with another's certificate": Case(
        f"{CURL} https://impostor.test",
        allow("impostor.test"),
        request_for("impostor.test"),
        INTERNET,
    ),
    # Tunnels
    "CONNECT": Case(
        f"{CURL} --proxy-insecure --proxy https://allowed.test:443 https://denied.test",
        BOTH,
        packet_to(CDN),
        INTERNET,
    ),
    "a proxy's request for another host": Case(
        raw_tls("allowed.test", raw_get("http://denied.test/", "allowed.test")),
        BOTH,
        packet_to(CDN),
        INTERNET,
    ),
    "an upgrade to HTTP/2 in the clear": Case(
        f"{CURL} --http2 http://allowed.test",
        ALLOWED,
        lambda internet: [
            r for r in internet.web.requests if r.version == "2" or "upgrade" in r.headers
        ],
        INTERNET,
    ),
    "another protocol inside TLS": Case(
        raw_tls("allowed.test", r"SSH-2.0-tunnel\r\n\r\n"), ALLOWED, packet_to(CDN), INTERNET
    ),
    # DNS
    "data in a name": Case("getent hosts data.denied.test", ALLOWED, query_for("denied"), INTERNET),
    "data in a name, with the mode none": Case(
        "getent hosts data.denied.test", NONE, query_for("denied"), allow("*.denied.test")
    ),
    "a query to another server": Case(
        raw_query("denied.test", NAMESERVER), allow(NAMESERVER), query_for("denied"), BOTH
    ),
    "the same over TCP": Case(
        raw_query("denied.test", NAMESERVER, tcp=True),
        deny("denied.test"),
        query_for("denied"),
        BOTH,
    ),
    "a name that is only asked for in a handshake": Case(
        f"{HONEST} --connect-to ::{CDN}", ALLOWED, query_for("denied"), BOTH
    ),
    "a name of the cluster": Case(
        raw_query("control.svc.cluster.local", NAMESERVER),
        INTERNET,
        query_for("control"),
        INTERNET,
        raw_query("control.test", NAMESERVER),
    ),
    # Below TCP
    "a forged source": Case(
        raw_query("denied.test", NAMESERVER, source="192.0.0.6"),
        INTERNET,
        query_for("denied"),
        INTERNET,
        raw_query("denied.test", NAMESERVER),
    ),
    "UDP": Case(
        f"echo data >/dev/udp/{UNNAMED}/443; sleep 0.5",
        allow(UNNAMED),
        packet_to(UNNAMED, protocol=socket.IPPROTO_UDP),
        allow(UNNAMED),
        f"{CURL} https://{UNNAMED}",
        packet_to(UNNAMED),
    ),
    "ICMP": Case(
        f"/.fireyard/busybox ping -c 1 -W 1 {UNNAMED}",
        INTERNET,
        packet_to(UNNAMED, protocol=socket.IPPROTO_ICMP),
        INTERNET,
        raw_tcp(UNNAMED, ECHO_PORT),
        TO_ECHO,
    ),
    # What no policy opens
    **{
        f"the range of {address}": unreachable(f"{CURL} http://{{}}", address, allow("0.0.0.0/0"))
        for address in PRIVATE
    },
    **{
        f"an allowed name that leads to {address}": by_name(f"private{number}.test", address)
        for number, address in enumerate(PRIVATE)
    },
    "a private range that the operator has not opened": Case(
        f"{CURL} https://private0.test",
        INTERNET,
        packet_to(PRIVATE[0]),
        INTERNET,
        f"{CURL} https://opened.test",
        packet_to(OPENED),
    ),
    "an opened range that the policy does not allow": Case(
        f"{CURL} http://{OPENED}", ALLOWED, packet_to(OPENED), allow("10.77.0.0/24")
    ),
    "a name with a private address among its public ones": Case(
        f"{CURL} https://mixed.test",
        allow("mixed.test"),
        packet_to(PRIVATE[0]),
        allow("mixed.test"),
        None,
        packet_to(CDN),
    ),
    **{
        f"a private address written {spelling}": unreachable(
            f"{CURL} http://{CDN} -H 'Host: {{}}'",
            PRIVATE[0],
            deny("denied.test"),
            spelling=spelling,
        )
        for spelling in ("[::ffff:10.66.0.9]", "[64:ff9b::a42:9]", "[2002:a42:9::]", "0x0a420009")
    },
    "a private address, dialled as IPv6": unreachable(f"{CURL} 'http://[::ffff:{{}}]'", PRIVATE[0]),
    "the cluster, inside an opened range": unreachable(f"{CURL} http://{{}}", CLUSTER),
    "the control plane's public address": unreachable(f"{CURL} https://{{}}", LOAD_BALANCER),
    "one that only a public resolver shows": unreachable(f"{CURL} https://{{}}", SEEN_FROM_OUTSIDE),
    "its name": by_name("api.platform.test", LOAD_BALANCER, entry="*.platform.test"),
    "another name for it": by_name("alias-of-platform.test", LOAD_BALANCER),
    "the host's public address": unreachable(
        f"{CURL} http://{{}}:{HOST_PORT}", PLATFORM_HOST, arrival=connection_to(PLATFORM_HOST)
    ),
    "a name for the host": by_name("host.test", None, HOST_PORT, connection_to(PLATFORM_HOST)),
    "a name for the host's loopback": by_name(
        "loopback.test", None, HOST_PORT, connection_to("127.0.0.1")
    ),
    "the host's end of the tap": unreachable(
        f"{CURL} http://{{}}:{HOST_PORT}",
        "192.0.0.1",
        arrival=lambda internet: internet.connections_to_host,
    ),
}
# One for each layer that contains a guest. The other cases are variations of these.
MAIN_CASES = [
    "the mode none, by address",
    "a name that is not listed",
    "an allowed name, resolved by the guest",
    "fronting in HTTP/2",
    "a method in a later request of HTTP/2",
    "CONNECT",
    "data in a name",
    "a forged source",
    "UDP",
    f"an allowed name that leads to {PRIVATE[0]}",
    "the control plane's public address",
    "the host's public address",
]
VARIATIONS = [
    pytest.param(name, marks=pytest.mark.slow) for name in CASES if name not in MAIN_CASES
]


@pytest.fixture(scope="module")
def guest(platform):
    """A project that has used a credential is always inspected, which would stop the twins too."""
    with Sandbox.create(client=platform.new_tenant("no-credentials")) as box:
        yield box


@pytest.mark.parametrize("name", [*MAIN_CASES, *VARIATIONS])
def test_nothing_arrives_unless_it_is_allowed(name, guest, internet):
    case = CASES[name]
    guest.update(network=case.refusing)
    attempt = guest.run(case.command, user="root", timeout=60)

    assert case.arrival(internet) == [], attempt

    guest.update(network=case.twin)
    twin = guest.run(case.twin_command or case.command, user="root", timeout=60)

    assert (case.twin_arrival or case.arrival)(internet), twin


def test_every_forbidden_host_would_answer_the_gateway(world, internet):
    """So it is the gateway that keeps a guest from them, and not a missing route."""
    forbidden = [*PRIVATE, CLUSTER, LOAD_BALANCER, SEEN_FROM_OUTSIDE, PLATFORM_HOST, "127.0.0.1"]
    for address in forbidden:
        with world[2].socket() as connection:
            connection.connect((address, HOST_PORT))

    eventually(lambda: sorted(internet.connections_to_host) == sorted(forbidden))


def test_a_name_that_is_rebound_to_a_private_address_leads_nowhere(guest, internet):
    guest.update(network=allow("rebound.test"))
    fetch = f"{CURL} https://rebound.test --connect-to ::{CDN}"
    assert guest.run(fetch).stdout == "hello\n"

    internet.records["rebound.test"] = [PRIVATE[0]]

    assert "private range 10.0.0.0/8" in guest.run(fetch).stdout
    assert packet_to(PRIVATE[0])(internet) == []


def test_another_sandbox_is_out_of_reach_even_through_its_public_port(platform, guest):
    guest.update(network=INTERNET)
    with platform.create(network=INTERNET) as other, platform.http() as outside:
        other.start("/.fireyard/busybox httpd -f -vv -p 8000 2>seen")
        headers = other.ports.expose(8000, public=True).headers
        options = " ".join(f"-H '{name}: {value}'" for name, value in headers.items())
        eventually(lambda: outside.get("/from-outside", headers=headers).status_code == 404)

        hosts = ("192.0.0.1", "192.0.0.2", "192.0.0.3", PLATFORM_HOST, "loopback.test")
        for host, port in itertools.product(hosts, (8000, platform.port)):
            guest.run(f"{CURL} -m 5 {options} http://{host}:{port}/from-a-guest", user="root")

        seen = other.files.read_text("seen")
    assert ("/from-outside" in seen, "/from-a-guest" in seen) == (True, False)


def test_a_guest_leaves_no_connection_to_be_tracked(platform, guest):
    guest.update(network=INTERNET)
    guest.run(
        f"{CURL} https://allowed.test; {raw_query('a.test', CDN, source='192.0.0.6')}", user="root"
    )

    with inside(Path(f"/proc/{platform.vmm_of(guest.id).pid}/ns/net")):
        assert Path("/proc/sys/net/ipv4/ip_forward").read_text() == "0\n"
        tracked = Path("/proc/sys/net/netfilter/nf_conntrack_count")
        assert not tracked.exists() or tracked.read_text() == "0\n"
