"""Each drill causes a fault, waits for Prometheus's alert, and runs the runbook's commands."""

import json
import os
import shutil
import signal
import threading
from contextlib import suppress
from functools import partial

import pytest

from fireyard import Client, ConflictError, Sandbox, State
from harness.platform import SHORT_LIMITS, Platform, free_metrics_ports, is_alive
from harness.prometheus import prometheus
from harness.runbooks import Drill
from harness.waiting import eventually, repeating

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SCAN = """python3 -c '
import socket, time
resolver = open("/etc/resolv.conf").read().split("nameserver")[1].split()[0]
out = socket.socket(type=socket.SOCK_DGRAM)
for number in range(10**9):
    name = b"\\x09%09d\\x04test\\0" % (number % 50)
    out.sendto(b"id\\1\\0\\0\\1" + bytes(6) + name + b"\\0\\1\\0\\1", (resolver, 53))
    time.sleep(0.005)' scanner"""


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
        platform.up("--workers", 2)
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


def test_pool_exhausted(platform, paged):
    platform.client.pools.set("small", min_size=0, max_size=0)

    with repeating(lambda: platform.create().delete()):
        drill = paged("PoolExhausted")
        assert "max_size" in drill.paste("Diagnosis")
        drill.paste("Fix", MIN="3", MAX="4")
        drill.see_it_clear()

    assert platform.client.pools.get("small").hits > 0


def test_slow_creates(platform, paged):
    first, second = (host.name for host in platform.client.list_hosts())
    workers = [platform.process(name) for name in (first, second)]

    def create_on_sluggish_hosts():
        with platform.cut_off(first), platform.cut_off(second):
            waking = threading.Timer(1.1, lambda: [it.resume() for it in workers])
            waking.start()
            box = platform.create()
            waking.join()
        box.delete()

    with repeating(create_on_sluggish_hosts):
        drill = paged("SlowCreates")
        drill.paste("Diagnosis", "Fix", TEMPLATE="base", MIN="3")
        drill.see_it_clear()

    assert platform.client.pools.get("base").hits > 0


def test_fleet_full_and_the_errors_that_come_of_it(platform, paged):
    platform.create().fork(5)
    impatient = Client(platform.url, platform.api_key, retry_seconds=0)

    with repeating(lambda: Sandbox.create(client=impatient).delete(), pause=1):
        errors, drill = paged("ApiErrors"), paged("FleetFull")
        assert errors.paste("Diagnosis").split()[1] == "no_capacity"
        assert "growing off" in drill.paste("Diagnosis")
        drill.paste("Let the fleet grow")
        drill.see_it_clear()
        errors.see_it_clear()

    quotas = drill.paste("Limit an organisation", ORG="default", LIMIT="99")
    assert "max_sandboxes        99" in quotas


def test_host_lost(platform, paged):
    box = with_note(platform)
    box.checkpoint()
    home = box.info.host

    with platform.cut_off(home):
        platform.vmm_of(box.id).kill()
        drill = paged("HostLost")
        assert box.id in drill.paste("Diagnosis")
        drill.paste("Fix")
        drill.see_it_clear()

    assert (box.run("cat /dev/shm/note").stdout, box.refresh().host != home) == ("kept\n", True)


def test_drain_stuck(platform, paged):
    box = with_note(platform)
    home = box.info.host
    platform.client.fleet.cordon(other_than(platform, home))
    platform.client.fleet.drain(home)

    drill = paged("DrainStuck")
    assert "has room" in drill.paste("Diagnosis")
    drill.paste("Add a host")
    drill.see_it_clear()

    eventually(lambda: box.refresh().host != home)
    assert box.run("cat /dev/shm/note").stdout == "kept\n"
    drill.paste("Start the drain yourself")


def test_btrfs_full(platform, paged, request):
    volume = platform.data_dir / "volume"
    request.addfinalizer(partial((volume / "core.dump").unlink, missing_ok=True))

    def grow():
        """It also takes what the workers free by dropping their caches."""
        with (volume / "core.dump").open("ab") as dump, suppress(OSError):
            if (room := shutil.disk_usage(volume).free - 2**30) > 0:
                os.posix_fallocate(dump.fileno(), dump.tell(), min(room, 2**28))

    with repeating(grow):
        drill = paged("BtrfsFull", VOLUME=str(volume))
    (found,) = [word for word in drill.paste("Diagnosis").split() if word.endswith(".dump")]
    drill.paste("Delete a stray file", "Free space for metadata", FILE=found)
    drill.see_it_clear()

    with_note(platform).suspend()


def test_database_failover(platform, paged):
    box, url = with_note(platform), f"postgresql://postgres@/postgres?host=/run/{platform.name}"
    (platform.data_dir / "postgres/data/standby.signal").touch(0o666)
    platform.kill("postgres", signal.SIGINT)  # It comes back as a standby, with no primary.

    drill = paged("DatabaseUnavailable", DATABASE_URL=url)
    assert drill.paste("Diagnosis") == "t\n"
    drill.paste("Fix")
    drill.see_it_clear()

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
        drill.paste("Fix")
        assert platform.client.fleet.status().retiring == "off"
    drill.see_it_clear()

    assert "undone" in [event.kind for event in box.events()]
    assert box.run("cat /dev/shm/note").stdout == "kept\n"


def test_abusive_sandbox(platform, paged):
    innocent, tenant = with_note(platform), platform.new_tenant("scanners")
    box = Sandbox.create(client=tenant)
    box.start(SCAN)

    drill = paged("AbusiveSandbox")
    printed = drill.paste("Diagnosis", "Fix", "Verify")
    drill.until_clear()

    assert "scanner " in printed, "the copy has its process"
    assert (box.refresh().state, innocent.refresh().state) == (State.PAUSED, State.RUNNING)
    kept = json.loads((platform.data_dir.parent / f"{box.id}-egress.json").read_text())
    assert "000000007.test" in {decision["host"] for decision in kept}
    with pytest.raises(ConflictError, match="quarantine"):
        box.delete()
    platform.cli("sandbox", "release", box.id)
    box.delete()


def test_unknown_vms(platform, paged):
    box = with_note(platform)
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


def test_roll_failed(platform, paged):
    box = with_note(platform)
    platform.sql(
        """CREATE FUNCTION other_cpu() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN NEW.loads = NEW.loads || '{"cpu_model": "other"}'; RETURN NEW; END $$;
        CREATE TRIGGER other_cpu BEFORE INSERT ON hosts FOR EACH ROW EXECUTE FUNCTION other_cpu()"""
    )
    platform.client.fleet.switch(growing="on")
    platform.client.fleet.roll()

    drill = paged("RollFailed")
    platform.sql("DROP FUNCTION other_cpu CASCADE")
    assert "another CPU" in drill.paste("Diagnosis")
    drill.paste("Cancel the roll")
    drill.see_it_clear()

    assert box.run("cat /dev/shm/note").stdout == "kept\n"


def test_program_down(platform, paged):
    box = with_note(platform)
    platform.kill("watchdog")
    platform.kill(box.info.host.replace("worker", "gateway"))

    unscraped, drill = paged("ProgramDown"), paged("GatewayDown")
    assert drill.labels["host"] == unscraped.labels["host"] == box.info.host
    drill.paste("Diagnosis", "Fix")
    drill.see_it_clear()
    unscraped.until_clear()

    assert box.run("cat /dev/shm/note").stdout == "kept\n"


def test_snapshots_incompatible(platform, paged):
    box = with_note(platform)
    box.suspend()
    for checkpoint in platform.client.list_checkpoints():
        platform.client.delete_checkpoint(checkpoint.id)
    platform.sql("""UPDATE snapshots SET traits = traits || '{"host_kernel": "gone"}'""")

    drill = paged("SnapshotsIncompatible")
    assert "gone" in drill.paste("Diagnosis")
    with pytest.raises(ConflictError, match="from_disk"):
        box.resume()
    drill.paste("Fix", SANDBOX=box.id)
    drill.see_it_clear()

    assert box.run("cat note").stdout == "kept\n"
