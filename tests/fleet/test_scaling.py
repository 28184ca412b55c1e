import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from fireyard import ForbiddenError
from harness.counting import counting
from harness.http import assert_problem
from harness.waiting import eventually


def serving(fleet):
    return {host.name for host in fleet.status().hosts if host.takes_sandboxes}


@pytest.mark.slow
def test_past_the_last_room_creates_are_refused_and_count_as_demand(platform, fleet, api):
    asleep = platform.create()
    asleep.suspend()
    first, *others = sorted(serving(fleet))
    for name in others:
        fleet.cordon(name)

    with ThreadPoolExecutor(40) as threads:
        replies = list(threads.map(lambda _: api.post("/v1/sandboxes"), range(40)))

    made = [reply.json()["id"] for reply in replies if reply.status_code == 201]
    refused = [reply for reply in replies if reply.status_code != 201]
    assert (len(made), len(refused)) == (4, 36)
    for reply in refused:
        assert_problem(reply, 503, "no_capacity")
        assert int(reply.headers["Retry-After"]) > 0
    assert fleet.status().headroom.refused_mib == 36 * 512
    for _ in range(3):
        assert api.post("/v1/sandboxes", headers={"Idempotency-Key": "again"}).status_code == 503
    with platform.http(platform.new_tenant("capped", max_sandboxes=2).key) as capped:
        assert {capped.post("/v1/sandboxes").status_code for _ in range(5)} == {503}
    assert fleet.status().headroom.refused_mib == (36 + 1 + 2) * 512

    assert api.post(f"/v1/sandboxes/{asleep.id}/resume").status_code == 503
    platform.delete(made[0])
    assert "waiting to resume" in api.post("/v1/sandboxes").json()["detail"]
    assert asleep.resume().host == first
    fleet.switch(growing="dry-run")
    eventually(lambda: any(e.is_dry_run and e.kind == "launch" for e in fleet.status().events))
    assert fleet.status().groups[0].desired == 3

    fleet.switch(growing="on")
    assert platform.create().info.host not in (first, *others)
    eventually(lambda: "at_max_size" in fleet.status().alerts)


@pytest.mark.slow
def test_a_floor_adds_a_host_and_afterwards_the_emptiest_is_drained_and_ended(platform, fleet):
    fleet.switch(growing="on", retiring="dry-run")
    assert "4 hosts until" in platform.cli("fleet", "scale", "--min", 4, "--until", "1h").stdout
    hosts = sorted(eventually(lambda: len(names := serving(fleet)) == 4 and names))
    boxes = {}
    for name, count in zip(hosts, (2, 1, 2, 2), strict=True):
        with platform.full(*set(hosts) - {name}):
            boxes[name] = [platform.create() for _ in range(count)]
    emptiest = hosts[1]

    platform.sql("UPDATE fleet SET floor = floor || jsonb_build_object('until', now())")
    eventually(lambda: any(e.is_dry_run and emptiest in e.detail for e in fleet.status().events))
    assert (fleet.status().floor, serving(fleet)) == (None, set(hosts))

    with counting(platform, boxes[emptiest]):
        fleet.switch(retiring="on")
        eventually(lambda: {host.name for host in fleet.status().hosts} == set(hosts) - {emptiest})
    assert not (platform.data_dir / "volume" / emptiest).exists()
    assert all(box.refresh().host == name for name in serving(fleet) for box in boxes[name])


def test_status_shows_the_decision_and_keeps_it_live(platform, fleet):
    eventually(lambda: fleet.status().decision)
    shown = platform.cli("fleet", "status").stdout
    assert all(word in shown for word in ("headroom", "6144 of 6144 MiB free", "Need "))
    assert isinstance(json.loads(platform.cli("fleet", "status", "--json").stdout), list)

    command = [*platform.program, "fleet", "status", "--watch", "--json", "--full"]
    with subprocess.Popen(command, env=platform.env, stdout=subprocess.PIPE) as watch:
        try:
            assert json.loads(watch.stdout.readline())["retiring"] == "on"
            platform.cli("fleet", "scale", "--retiring", "off")
            assert any(json.loads(line)["retiring"] == "off" for line in watch.stdout)
        finally:
            watch.terminate()


@pytest.mark.parametrize(
    ("floor", "cause"),
    [
        ({"hosts": 2, "until": "2001-01-01T00:00:00Z"}, "has passed"),
        ({"hosts": 2, "until": "9999-12-31T23:59:59-12:00"}, "90 days"),
        ({"hosts": 2, "until": "2999-01-01T00:00:00"}, "timezone"),
        ({"hosts": 2}, "until"),
    ],
)
def test_a_wrong_floor_is_refused_with_its_cause(api, floor, cause):
    reply = api.patch("/v1/fleet", json={"floor": floor})

    assert cause in assert_problem(reply, 400, "invalid_request")["detail"]


def test_only_an_operator_steers_the_fleet_and_only_within_its_groups(platform):
    refused = platform.cli("fleet", "scale", "--min", 5, "--until", "1h", check=False)
    assert "because the maximum is 4" in refused.stderr

    tenant = platform.new_tenant("outsider").fleet
    for call in (tenant.status, tenant.roll, tenant.remove_floor, lambda: tenant.drain("worker-1")):
        with pytest.raises(ForbiddenError):
            call()
