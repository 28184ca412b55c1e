"""Each drill causes a fault, waits for Prometheus's alert, and runs the runbook's commands.

Each drill also has a decoy: something innocent that a careless procedure would blame or damage.
"""

import json
import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

import pytest

from fireyard import Client, ConflictError, ForbiddenError, RateLimitError, Sandbox, State
from harness.platform import SHORT_LIMITS, Platform, free_metrics_ports, is_alive
from harness.prometheus import prometheus
from harness.runbooks import Drill
from harness.waiting import eventually, repeating

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

LOOKUPS = """python3 -c '
import socket, time
resolver = open("/etc/resolv.conf").read().split("nameserver")[1].split()[0]
out = socket.socket(type=socket.SOCK_DGRAM)
for number in range({}):
    name = b"\\x09%09d\\x04test\\0" % (number % 50)
    out.sendto(b"id\\1\\0\\0\\1" + bytes(6) + name + b"\\0\\1\\0\\1", (resolver, 53))
    time.sleep({})' scanner"""


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    """Two hosts with room for three sandboxes each. It grows only when a runbook lets it."""
    platform = Platform(
        tmp_path_factory.mktemp("drills"),
        metrics_port=free_metrics_ports(),
        pools="{}",
        host_memory_mib=1536,
        max_workers=4,
        volume_gib=16,
        host_silence_seconds=10,
        host_lost_seconds=12,
        host_boot_seconds=1,
        spare_capacity_percent=0,
        scale_in_after_seconds=1,
        retirements_per_hour=1000,
        save_retry_seconds=3,
        **SHORT_LIMITS,
    )
    with platform.cleaned_up():
        platform.up_with_workers(2)
        yield platform


@pytest.fixture
def paged(platform, tmp_path):
    client = platform.client
    client.fleet.switch(growing="off", retiring="on")
    client.fleet.remove_floor()
    eventually(lambda: [it.takes_sandboxes for it in client.list_hosts()] == [True, True])
    with prometheus(tmp_path, platform) as watcher:
        yield partial(Drill, platform, watcher)
    for pool in client.pools.list():
        client.pools.delete(pool.name)
    for sandbox in client.list_sandboxes():
        platform.delete(sandbox.id)
    for host in client.list_hosts():
        if host.cause == "operator":
            client.fleet.uncordon(host.name)


def with_note(platform):
    box = platform.create()
    box.run("echo kept >/dev/shm/note; echo kept >note")
    return box


def other_than(platform, name):
    return next(host.name for host in platform.client.list_hosts() if host.name != name)


def health_in(status):
    """Return each host's health, from the output of `fleet status`."""
    return dict(re.findall(r"^(worker-\d+) +(\w+)", status, re.MULTILINE))


def test_pool_exhausted(platform, paged):
    platform.client.pools.set("decoy", memory_mib=256, min_size=0, max_size=0)
    platform.sql("UPDATE pools SET misses = 10000, arrivals_seen = 10000")
    platform.client.pools.set("small", min_size=0, max_size=0)

    with repeating(lambda: platform.create().delete()):
        drill = paged("PoolExhausted")
        assert "max_size" in drill.paste("Diagnosis")
        drill.paste("Fix", MIN="3", MAX="4")
        drill.see_it_clear()

    assert platform.client.pools.get("small").hits > 0
    assert platform.client.pools.get("decoy").max_size == 0


def test_slow_creates(platform, paged):
    first, second = (host.name for host in platform.client.list_hosts())
    platform.client.pools.set("decoy", memory_mib=256, min_size=0, max_size=0)
    platform.sql("UPDATE pools SET misses = 10000, arrivals_seen = 10000")

    def create_on_hosts_that_restore_slowly():
        with ThreadPoolExecutor(1) as thread:
            creating = thread.submit(platform.create)
            while not wait([creating], timeout=0.02).done:
                starting = platform.client.list_sandboxes(states=["creating"])
                if any(sandbox.source == "snapshot" for sandbox in starting):
                    with platform.cut_off(first), platform.cut_off(second):
                        time.sleep(1.1)
                    break
        creating.result().delete()

    with repeating(create_on_hosts_that_restore_slowly):
        drill = paged("SlowCreates")
        latest = drill.paste("Diagnosis").splitlines()[-1]
        assert "Template base" in latest
        assert latest.endswith("No warm pool has this template and size.")
        drill.paste("Fix", TEMPLATE="base", MIN="3")
        drill.see_it_clear()

    assert platform.client.pools.get("base").hits > 0


def test_fleet_full_and_the_errors_that_come_of_it(platform, paged):
    decoy = Sandbox.create(client=platform.new_tenant("sleepers"))
    decoy.suspend()
    platform.client.set_quota("sleepers", max_sandboxes=0)
    for _ in range(30):  # These requests fail too, but through no fault of the platform's.
        with pytest.raises(RateLimitError):
            decoy.resume()
    platform.create().fork(5)
    impatient = Client(platform.url, platform.api_key, retry_seconds=0)

    with repeating(lambda: Sandbox.create(client=impatient).delete(), pause=1):
        errors, drill = paged("ApiErrors"), paged("FleetFull")
        assert errors.paste("Diagnosis").split()[1] == "no_capacity"
        found = drill.paste("Diagnosis")
        assert "growing off" in found
        used = dict(re.findall(r"^(default|sleepers) +(\d+)", found, re.MULTILINE))
        assert used == {"default": "6", "sleepers": "0"}
        drill.paste("Let the fleet grow")
        drill.see_it_clear()
        errors.see_it_clear()

    quotas = drill.paste("Limit an organisation", ORG="default", LIMIT="99")
    assert "max_sandboxes        99" in quotas
    decoy.delete()


def test_host_lost(platform, paged):
    home, other = (host.name for host in platform.client.list_hosts())
    acme, globex = platform.new_tenant("acme"), platform.new_tenant("globex")
    platform.client.fleet.cordon(home)
    decoy = Sandbox.create(client=acme)  # It could be recovered, but fails on another host.
    decoy.checkpoint()
    platform.vmm_of(decoy.id).kill()
    eventually(lambda: decoy.refresh().state == State.FAILED)
    platform.client.fleet.uncordon(home)
    platform.client.fleet.cordon(other)
    saved = [Sandbox.create(client=tenant) for tenant in (acme, globex)]
    for box in saved:
        box.run("echo kept >/dev/shm/note")
        box.checkpoint()
    unsaved = Sandbox.create(client=globex, checkpoint_every=None)
    platform.client.fleet.uncordon(other)

    with platform.cut_off(home):
        for box in (*saved, unsaved):
            platform.vmm_of(box.id).kill()
        drill = paged("HostLost")
        assert unsaved.id in drill.paste("Diagnosis")
        report = drill.paste("Fix")
        drill.see_it_clear()

    outcomes = dict(re.findall(r"^  (\w{20}) +(\w+)", report, re.MULTILINE))
    assert outcomes == {box.id: "recovered" for box in saved} | {unsaved.id: "lost"}
    for box in saved:
        assert (box.run("cat /dev/shm/note").stdout, box.refresh().host) == ("kept\n", other)
    assert decoy.refresh().state == State.FAILED
    for box in (*saved, unsaved, decoy):
        box.delete()


def test_drain_stuck(platform, paged):
    box = with_note(platform)
    home = box.info.host
    decoy = other_than(platform, home)  # It is out of service too, but is not being drained.
    platform.client.fleet.cordon(decoy)
    plan = platform.cli("fleet", "drain", home, "--dry-run", check=False)
    assert (plan.returncode, "room for 1 sandbox" in plan.stderr) == (1, True)
    platform.client.fleet.drain(home)

    drill = paged("DrainStuck")
    found = drill.paste("Diagnosis")
    assert (drill.labels["host"], "has room" in found) == (home, True)
    assert health_in(found) == {home: "draining", decoy: "cordoned"}
    drill.paste("Add a host")
    drill.see_it_clear()

    eventually(lambda: box.refresh().host != home)
    assert box.run("cat /dev/shm/note").stdout == "kept\n"
    drill.paste("Start the drain yourself")


def test_btrfs_full(platform, paged, request):
    volume = platform.data_dir / "volume"
    decoy = platform.create(disk_mib=32 * 1024)  # Its sparse disk looks larger than the dump.
    decoy.run("echo kept >note")
    request.addfinalizer(partial((volume / "core.dump").unlink, missing_ok=True))

    def grow():
        """It also takes what the workers free by dropping their caches."""
        with (volume / "core.dump").open("ab") as dump, suppress(OSError):
            if (room := shutil.disk_usage(volume).free - 2**30) > 0:
                os.posix_fallocate(dump.fileno(), dump.tell(), min(room, 2**28))

    with repeating(grow):
        drill = paged("BtrfsFull", VOLUME=str(volume))
    listed = re.findall(rf"^\S+\t({volume}/.+)", drill.paste("Diagnosis"), re.MULTILINE)
    found = listed[0]
    assert found.endswith("core.dump")
    drill.paste("Delete a stray file", "Free space for metadata", FILE=found)
    drill.see_it_clear()

    decoy.suspend()
    assert decoy.run("cat note").stdout == "kept\n"


def test_database_failover(platform, paged):
    box, url = with_note(platform), f"postgresql://postgres@/postgres?host=/run/{platform.name}"
    (platform.data_dir / "postgres/data/standby.signal").touch(0o666)
    platform.kill("postgres", signal.SIGINT)  # It comes back as a standby, with no primary.

    drill = paged("DatabaseUnavailable", DATABASE_URL=url)
    assert drill.paste("Diagnosis") == "t\n"
    drill.paste("Fix")
    drill.see_it_clear()

    # The decoy is the hosts: none could record a heartbeat, but none is dead.
    assert [host.lost_at for host in platform.client.list_hosts()] == [None, None]
    assert box.run("cat /dev/shm/note").stdout == "kept\n"


def test_object_store_failing(platform, paged):
    box = with_note(platform)
    impatient = Sandbox.connect(
        box.id, client=Client(platform.url, platform.api_key, retry_seconds=0)
    )

    with (
        platform.unwritable(platform.data_dir / "objects/packs/v2"),
        repeating(impatient.suspend),
    ):
        drill = paged("ObjectStoreFailing")
        assert "not permitted" in drill.paste("Diagnosis")
        # The decoy is the host, on which every suspend fails.
        assert set(health_in(platform.cli("fleet", "status").stdout).values()) == {"ok"}
        drill.paste("Fix")
        assert platform.client.fleet.status().retiring == "off"
    drill.see_it_clear()

    assert "undone" in [event.kind for event in box.events()]
    assert box.run("cat /dev/shm/note").stdout == "kept\n"


def test_abusive_sandbox(platform, paged):
    decoy, tenant = with_note(platform), platform.new_tenant("scanners")
    decoy.run(LOOKUPS.format(10_000, 0.001))  # Its total stays the highest on the host.
    eventually(lambda: not decoy.metrics(seconds=30).denied_per_second)
    box = Sandbox.create(client=tenant)
    box.start(LOOKUPS.format(10**9, 0.01))
    platform.client.set_quota("scanners", max_sandboxes=2)

    drill = paged("AbusiveSandbox")
    first_row = drill.paste("Find the sandbox").splitlines()[1].split()
    found = {"SANDBOX": first_row[0], "ORG": first_row[-2], "PROJECT": "default"}
    totals = {it.id: it.refused_egress for it in platform.client.list_hosted(box.info.host)}
    assert totals[decoy.id] > totals[box.id]
    assert (found["SANDBOX"], found["ORG"]) == (box.id, "scanners")
    steps = ("Read the denials", "Quarantine the sandbox", "Examine a copy")
    printed = drill.paste(*steps, "Suspend the organisation", **found)
    drill.see_it_clear()

    assert " scanner\n" in printed, "the copy has its process"
    kept = json.loads((platform.data_dir.parent / f"{box.id}-egress.json").read_text())
    assert "000000007.test" in {decision["host"] for decision in kept}
    assert decoy.run("cat /dev/shm/note").stdout == "kept\n"
    with pytest.raises(ForbiddenError, match="Scanning the network"):
        box.refresh()

    drill.paste("Close the case", **found)

    after = platform.client.get_organisation("scanners")
    assert (after.max_sandboxes, after.network_ceiling, after.suspension) == (2, None, None)
    box.delete()
    Sandbox.create(client=tenant).delete()


def test_unknown_vms(platform, paged):
    box, decoy = with_note(platform), with_note(platform)
    assert decoy.info.host == box.info.host
    vmm = platform.vmm_of(box.id)
    platform.sql(
        f"""UPDATE sandboxes SET state = 'deleted', holds_host = false WHERE id = '{box.id}';
        DELETE FROM sandboxes WHERE id = '{box.id}'"""
    )

    drill = paged("UnknownVms")
    assert is_alive(vmm)
    drill.paste("Diagnosis", "Fix")
    drill.see_it_clear()

    assert (is_alive(vmm), platform.traces_of(box.id)) == (False, [])
    assert decoy.run("cat /dev/shm/note").stdout == "kept\n"


def test_roll_failed(platform, paged):
    box = with_note(platform)
    platform.sql(
        """CREATE FUNCTION other_cpu() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN NEW.loads = NEW.loads || '{"cpu_model": "other"}'; RETURN NEW; END $$;
        CREATE TRIGGER other_cpu BEFORE INSERT ON hosts FOR EACH ROW EXECUTE FUNCTION other_cpu()"""
    )
    blocked = platform.cli("fleet", "roll", "--dry-run", check=False)
    assert (blocked.returncode, "`growing` is `off`" in blocked.stderr) == (1, True)
    platform.client.fleet.switch(growing="on")
    decoys = {host.name for host in platform.client.list_hosts()}  # The old hosts are healthy.
    plan = json.loads(platform.cli("fleet", "roll", "--dry-run", "--json").stdout)
    assert plan["batches"] == [[other_than(platform, box.info.host)], [box.info.host]]
    assert plan["tenants"] == [{"organisation": "default", "sandboxes": 1}]
    platform.client.fleet.roll()

    drill = paged("RollFailed")
    platform.sql("DROP FUNCTION other_cpu CASCADE")
    blamed = re.search(r"Host (\S+) cannot restore .* another CPU", drill.paste("Diagnosis"))
    assert blamed[1] not in decoys
    drill.paste("Cancel the roll")
    drill.see_it_clear()

    assert box.run("cat /dev/shm/note").stdout == "kept\n"


def test_program_down(platform, paged):
    box = with_note(platform)
    decoy = other_than(platform, box.info.host)  # It takes no sandboxes either.
    platform.client.fleet.cordon(decoy)
    platform.kill("watchdog")
    platform.kill(box.info.host.replace("worker", "gateway"))

    unscraped, drill = paged("ProgramDown"), paged("GatewayDown")
    assert drill.labels["host"] == unscraped.labels["host"] == box.info.host
    assert health_in(drill.paste("Diagnosis")) == {box.info.host: "no_gateway", decoy: "cordoned"}
    drill.paste("Fix")
    assert health_in(drill.see_it_clear())[box.info.host] == "ok"
    unscraped.until_clear()

    assert box.run("cat /dev/shm/note").stdout == "kept\n"


def test_snapshots_incompatible(platform, paged):
    box = with_note(platform)
    box.suspend()
    platform.sql(
        f"""UPDATE snapshots SET traits = traits || '{{"host_kernel": "gone"}}'
        WHERE id = (SELECT snapshot_id FROM sandboxes WHERE id = '{box.id}')"""
    )
    decoy = with_note(platform)  # It is suspended too, but any host can restore it.
    decoy.suspend()

    drill = paged("SnapshotsIncompatible")
    rows = [line.split() for line in drill.paste("Diagnosis").splitlines()[1:3]]
    assert {"gone" in row: row[-1] for row in rows} == {True: "0", False: "2"}
    with pytest.raises(ConflictError, match="from_disk"):
        box.resume()
    drill.paste("Fix", SANDBOX=box.id)
    drill.see_it_clear()

    assert box.run("cat note").stdout == decoy.run("cat /dev/shm/note").stdout == "kept\n"
