"""Policies that change, programs that restart, and sandboxes that want more than their share."""

import signal
import socket
import time
from pathlib import Path

import dns.message
import psutil
import pytest

from fireyard import Client, ForbiddenError, Sandbox, UnavailableError
from fireyard.model.gateway import GATEWAY_ADDRESS
from fireyard.worker.network import inside
from harness.internet import CDN, ECHO_PORT, UNNAMED
from harness.waiting import PATIENCE_SECONDS, eventually

FETCH = "curl -sSk https://a.test"


def gateway_of(box):
    return box.info.host.replace("worker", "gateway")


def start_upload(box, internet, name, options=""):
    """An upload that never ends."""
    command = box.start(
        f"while echo data; do :; done | curl -sSk {options} -T - https://{name}/sink/{name}"
    )
    eventually(lambda: internet.web.received[name])
    return command


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_cut(command, internet):
    # What the gateway had already sent crossed a virtual link, and so has arrived by now.
    internet.forget()
    assert command.wait().exit_code != 0
    assert [packet for packet in internet.packets if packet.size > 100 and packet.port == 443] == []


@pytest.mark.parametrize(
    ("before", "after", "options"),
    [
        ({"allow": ["*.test"]}, {"allow": ["other.test"]}, "--http1.1"),
        slow({"allow": ["*.test"]}, {"allow": ["*.test"], "deny": [CDN]}, "--http2"),
        slow({"mode": "internet"}, {"mode": "none"}, ""),
        slow({"mode": "internet"}, {"mode": "internet", "deny": ["*.cut.test"]}, ""),
    ],
)
def test_a_change_cuts_what_it_no_longer_allows_before_it_returns(
    guest, internet, before, after, options
):
    name = f"{len(internet.web.received)}.cut.test"
    guest.update(network=before)
    upload = start_upload(guest, internet, name, options)

    guest.update(network=after)

    assert_cut(upload, internet)
    assert any(d.rule.startswith("cut by a change") for d in guest.egress() if d.host == name)


def test_a_change_leaves_alone_what_it_still_allows(guest, internet):
    guest.update(network={"allow": ["a.test", "b.test", UNNAMED]})
    events = guest.start("curl -sSkN https://a.test/events/kept")
    echo = guest.start(f"/.fireyard/busybox nc {UNNAMED} {ECHO_PORT}", stdin=True)
    eventually(lambda: internet.web.requests and any(p.port == ECHO_PORT for p in internet.packets))

    guest.update(network={"allow": ["a.test", "203.0.113.16/28"]})

    internet.web.released.add("kept")
    echo.write("still here")
    echo.close_stdin()
    assert (events.wait().stdout[-6:], echo.wait().stdout) == ("last\n\n", "still here")


@pytest.mark.slow
def test_an_organisations_default_and_ceiling(platform, internet):
    platform.client.create_organisation("bounded")
    keys = [
        platform.client.create_key(r, role=r, organisation="bounded").key for r in ("admin", "user")
    ]
    admin, user = (Client(platform.url, key) for key in keys)
    environment = {"FIREYARD_API_KEY": keys[0]}
    platform.cli("org", "network", "default", "--allow", "*.test", env=environment)
    with pytest.raises(ForbiddenError, match="admin"):
        user.set_network("bounded", ceiling=None)

    with Sandbox.create(client=user) as box:
        upload = start_upload(box, internet, "ceiling.test")
        admin.set_network("bounded", ceiling={"allow": ["a.test"]})

        assert_cut(upload, internet)
        said = box.run(f"{FETCH} https://b.test").stdout.splitlines()
        assert said[0] == "hello"
        assert "no entry of the organisation's maximum policy allows it" in said[1]
        for above in ({"mode": "internet"}, {"allow": ["a.test", "b.test"]}):
            with pytest.raises(ForbiddenError, match="maximum network policy"):
                box.update(network=above)
            with pytest.raises(ForbiddenError, match="maximum network policy"):
                Sandbox.create(client=user, network=above)


@pytest.mark.slow
def test_egress_outlasts_control_postgresql_and_the_worker(platform, guest, internet):
    guest.update(network={"allow": ["a.test"]})
    held = guest.start("curl -sSkN https://a.test/events/outage")
    loop = guest.start("while curl -sfk https://a.test/again; do :; done")

    def more_arrive():
        internet.forget()
        eventually(lambda: len(internet.web.requests) >= 2)

    more_arrive()
    with platform.without("control", "postgres", guest.info.host):
        more_arrive()
    assert loop.info().exit is None
    more_arrive()

    loop.kill()
    internet.web.released.add("outage")
    assert held.wait().stdout.endswith("last\n\n")


@pytest.mark.slow
def test_with_no_gateway_there_is_no_network_and_the_next_has_the_latest_policy(
    platform, guest, internet
):
    guest.update(network={"mode": "internet"})
    gateway = platform.process(gateway_of(guest))
    processes = [gateway, *gateway.children()]
    assert len(processes) == 3
    for process in processes:
        assert 0 not in (*process.uids(), *process.gids())
        assert "CapPrm:\t0000000000000000" in Path(f"/proc/{process.pid}/status").read_text()

    with platform.without(gateway_of(guest)):
        psutil.wait_procs(processes, timeout=10)
        refused = guest.run(f"curl -sS http://{UNNAMED}")
        guest.update(network={"allow": ["b.test"]})

    assert refused.exit_code == 7
    assert not any(
        packet.destination == UNNAMED and packet.port == 80 for packet in internet.packets
    )
    eventually(lambda: guest.run("curl -sk https://b.test").stdout == "hello\n")
    assert "refused" in guest.run(FETCH).stdout


def test_decisions_outlive_a_gateway_that_is_killed(platform, guest):
    guest.update(network={"mode": "none"})
    worker = platform.process(guest.info.host)
    with inside(Path(f"/proc/{platform.vmm_of(guest.id).pid}/ns/net")):
        resolver = socket.socket(type=socket.SOCK_DGRAM)
    resolver.settimeout(PATIENCE_SECONDS)

    worker.suspend()  # So that it collects nothing until the gateway is dead.
    try:
        with resolver:
            resolver.sendto(
                dns.message.make_query("last.test", "A").to_wire(), (GATEWAY_ADDRESS, 53)
            )
            resolver.recv(512)
        for process in platform.process(gateway_of(guest)).children():
            process.kill()
    finally:
        worker.resume()

    eventually(lambda: [d.count for d in guest.egress() if d.host == "last.test"] == [1])
    eventually(lambda: "refused" in guest.run(FETCH).stdout)


@pytest.mark.slow
def test_a_change_that_the_gateway_has_not_confirmed_is_an_error_and_is_not_lost(platform, guest):
    guest.update(network={"mode": "internet"})
    impatient = Sandbox.connect(
        guest.id, client=Client(platform.url, platform.api_key, retry_seconds=0)
    )
    processes = platform.process(gateway_of(guest)).children()
    try:
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        with pytest.raises(UnavailableError, match="stored, but"):
            impatient.update(network={"mode": "none"})
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)

    assert "the mode `none`" in guest.run(FETCH).stdout


@pytest.mark.slow
def test_a_database_from_an_older_backup_can_still_change_a_policy(platform, guest):
    for _ in range(3):
        guest.update(network={"mode": "internet"})
    platform.sql(
        f"UPDATE sandboxes SET egress_changes = egress_changes - 3, "
        f"egress_version_in_force = egress_version_in_force - 3 WHERE id = '{guest.id}'"
    )

    guest.update(network={"mode": "none"})

    assert "the mode `none`" in guest.run(FETCH).stdout


@pytest.mark.slow
def test_a_sandbox_at_its_cap_on_connections_is_told_and_starves_no_other(platform, guest):
    guest.update(network={"allow": [UNNAMED]})
    hoard = f"for _ in {{1..24}}; do exec {{fd}}<>/dev/tcp/{UNNAMED}/{ECHO_PORT}; done"
    events = guest.stream(f"{hoard}; curl -s http://{UNNAMED}; cat", stdin=True)
    hoarder = guest.command(next(events).id)

    assert "has 24 open connections, the limit" in next(events).text
    with platform.create(network={"allow": ["a.test"]}) as neighbour:
        assert neighbour.run(FETCH).stdout == "hello\n"
    hoarder.kill()
    eventually(lambda: guest.run(f"curl -s http://{UNNAMED}").stdout == "hello\n")


def test_bandwidth_is_capped_across_a_sandboxs_connections(guest):
    guest.update(network={"mode": "internet"})
    started = time.monotonic()

    sizes = guest.run(
        f"curl -sS -Z -o /dev/null -w '%{{size_download}} ' 'http://{CDN}/noise/{8 << 20}?[1-4]'"
    )

    # Only a cap that fails could make it quicker: 32 MiB at 8 MiB a second, less one burst.
    assert time.monotonic() - started > 3.5
    assert sizes.stdout.split() == [str(8 << 20)] * 4
