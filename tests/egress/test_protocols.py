"""What is allowed works, with no setting in the guest; and what is not says why."""

import hashlib
import json

import pytest

from harness.internet import CDN, ECHO_PORT, GREETING_PORT, UNNAMED
from harness.waiting import eventually
from harness.web import noise

VERSIONS = ["--http1.1", "--http2", "--http2 -H 'TE: trailers'"]


@pytest.fixture
def box(guest):
    guest.update(network={"allow": ["*.test"]})
    return guest


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_large_bodies_pass_whole_in_both_directions(box, version):
    size = 5_000_000
    result = box.run(
        f"""set -e; curl -sS {version} -w '%{{http_version}} ' -o /tmp/noise https://a.test/noise/{size}
        curl -sSk {version} --data-binary @/tmp/noise https://a.test/hash; echo
        curl -sSk {version} -T - https://a.test/hash </tmp/noise"""
    )

    digest = hashlib.sha256(noise(size)).hexdigest()
    assert result.stdout.split() == [version.split()[0].removeprefix("--http"), digest, digest]


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_bodies_are_streamed_rather_than_gathered(box, internet, version):
    name = f"stream{VERSIONS.index(version)}"
    events = box.stream(f"curl -sSkN {version} https://a.test/events/{name}")
    next(events)
    assert next(events).text == "data: first\n\n"
    internet.web.released.add(name)
    assert next(events).text == "data: last\n\n"

    # curl holds the end of one piece of its input back until it has the next.
    upload = box.start(f"curl -sSk {version} -T - https://a.test/sink/{name}", stdin=True)
    upload.write("x" * 200_000)
    eventually(lambda: internet.web.received[name])
    upload.close_stdin()
    assert (upload.wait().exit_code, len(internet.web.received[name])) == (0, 200_000)


@pytest.mark.slow
def test_a_slow_reader_gets_the_end_of_a_reply_whose_host_has_already_closed(box):
    sizes = [2_000_000 + 70_001 * step for step in range(6)]
    fetch = "curl -sSk --http1.1 https://a.test/noise/$size?close | (sleep 0.3; wc -c)"

    result = box.run(f"for size in {' '.join(map(str, sizes))}; do {fetch}; done")

    assert result.stdout.split() == list(map(str, sizes)), result.stderr


def test_http2_carries_many_requests_at_once_and_trailers(box, internet):
    many = box.run("curl -sSk -Z -w '%{num_connects}\n' 'https://a.test/[1-20]'").stdout.split()
    trailed = box.run("curl -sSkv -D - -H 'TE: trailers' https://a.test/trailers")

    assert (many.count("hello"), many.count("1")) == (20, 1)
    assert "grpc-status: 0" in trailed.stdout
    assert internet.web.requests[-1].version == "2"


@pytest.mark.slow
def test_a_connection_is_kept_on_both_sides(box, internet):
    fetched = box.run("curl -sSk --http1.1 -I 'https://a.test/[1-3]' -w '%{num_connects}'")

    assert fetched.stdout.count("200") == 3
    assert internet.queries.count("a.test") == 2, "one for the guest, and one for the only dial"


@pytest.mark.slow
def test_requests_and_websockets_work_from_python(box, python):
    program = """
import asyncio, os, requests, websockets.asyncio.client
print(requests.get("https://a.test").text, end="")
async def echo(url):
    async with websockets.asyncio.client.connect(url, open_timeout=None) as socket:
        await socket.recv()
        await socket.send(sent := os.urandom(300_000))
        print(await socket.recv() == sent[::-1])
for url in ("wss://a.test/socket", "ws://a.test/socket"):
    asyncio.run(echo(url))
"""
    result = box.run([*python, program])

    assert result.stdout.split() == ["hello", "True", "True"], result.stderr


@pytest.mark.slow
def test_no_session_ticket_follows_the_handshake(box):
    result = box.run("curl -sSv https://a.test")

    assert result.stdout == "hello\n"
    assert "TLS handshake, Finished" in result.stderr
    assert "ticket" not in result.stderr.lower()


def test_an_address_rule_passes_any_protocol_unread(guest, internet):
    guest.update(network={"allow": [UNNAMED, CDN, "a.test"]})
    guest.files.write("/tmp/ca.pem", internet.authority.certificate)

    result = guest.run(
        f"""head -1 </dev/tcp/{UNNAMED}/{GREETING_PORT}
        echo half-closed | /.fireyard/busybox nc {UNNAMED} {ECHO_PORT}
        curl -sS --cacert /tmp/ca.pem https://a.test"""
    )

    assert result.stdout == "220 hello\nhalf-closed\nhello\n", result.stderr


@pytest.mark.slow
def test_spellings_of_a_name_mean_the_same(guest, internet):
    policy = guest.update(network={"allow": ["BÜCHER.Test.", "xn--bcher-kva.test"]}).network

    result = guest.run("curl -sSk https://bücher.test https://XN--BCHER-KVA.test./")

    assert policy.allow == ["xn--bcher-kva.test"]
    assert result.stdout == "hello\n" * 2
    assert {request.host for request in internet.web.requests} == {"xn--bcher-kva.test"}


REFUSALS = [
    (
        "curl -sS https://other.test",
        "other.test:443: no entry of the sandbox's policy allows it",
    ),
    ("curl -s http://x.bad.test", "the sandbox's policy denies `*.bad.test`"),
    ("curl -sk https://private0.test", "10.66.0.9 is in the private range 10.0.0.0/8"),
    ("curl -sk https://impostor.test", "the host's certificate cannot be trusted"),
    (
        "curl -sk https://a.test -H 'Host: b.test'",
        "handshake named a.test, and the request b.test",
    ),
    ("curl -sk https://a.test:8444", "is allowed, but 203.0.113.10 did not answer"),
    (f"curl -sk https://{CDN}", "admits only HTTP, or TLS that gives the name"),
    (f"cat </dev/tcp/{UNNAMED}/{GREETING_PORT}", "no entry of the sandbox's policy allows it"),
]


@pytest.mark.parametrize(
    ("command", "rule"),
    [
        REFUSALS[0],
        *(pytest.param(*row, marks=pytest.mark.slow) for row in REFUSALS[1:-1]),
        REFUSALS[-1],
    ],
)
def test_a_refusal_names_its_rule_to_the_agent_and_in_the_record(guest, command, rule):
    allowed = ["a.test", "a.test:8444", "private0.test", "impostor.test"]
    guest.update(network={"allow": allowed, "deny": ["*.bad.test"]})

    said = guest.run(command).stdout

    assert said.startswith("Fireyard refused ")
    assert rule in said
    assert said.rstrip().endswith(f": {list(guest.egress(allowed=False))[-1].rule}.")


@pytest.mark.slow
def test_the_cli_shows_each_decision_even_after_the_sandbox_is_gone(platform):
    box = platform.cli("sandbox", "create", "--allow", "a.test,missing.test").stdout.strip()
    fetch = "curl -sk 'https://a.test/page?key=private' https://missing.test http://b.test; true"
    platform.cli("sandbox", "exec", box, "--", fetch)
    platform.cli("sandbox", "delete", box)

    listed = json.loads(platform.cli("sandbox", "egress", box, "--json").stdout)

    assert [(d["is_allowed"], d["protocol"], d["host"], d["path"]) for d in listed] == [
        (True, "dns", "a.test", None),
        (True, "https", "a.test", "/page"),
        (True, "dns", "missing.test", None),
        (False, "dns", "b.test", None),
        (False, "http", "b.test", "/"),
    ]
    assert listed[1]["rule"] == "the sandbox's policy allows `a.test`"
    assert listed[2]["rule"].endswith("but there is no such name")
    assert "a.test" not in platform.cli("sandbox", "egress", box, "--refused").stdout
