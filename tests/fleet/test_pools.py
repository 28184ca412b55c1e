import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from fireyard import ForbiddenError, RateLimitError, Sandbox
from harness.waiting import eventually


def filled(platform, count, name="warm", **spec):
    """Returns the ids of its VMs."""
    platform.client.pools.set(name, **{"min_size": count, "max_size": count} | spec)
    return ready(platform, count, name)


def ready(platform, count, name="warm"):
    query = f"SELECT id FROM pooled_vms WHERE state = 'ready' AND pool = '{name}'"
    return set(eventually(lambda: len(ids := platform.sql(query).split()) == count and ids))


def test_a_pooled_vm_is_used_once_and_a_miss_says_that_it_was_restored(platform, api):
    waiting = filled(platform, 2)

    with ThreadPoolExecutor() as threads:
        boxes = list(threads.map(lambda n: platform.create(env={"N": str(n)}), range(3)))

    assert {box.id for box in boxes if box.info.source == "pool"} == waiting
    assert sorted(box.info.source for box in boxes) == ["pool", "pool", "snapshot"]
    assert [list(box.list_commands()) for box in boxes] == [[], [], []]
    identities = [box.run("hostname; echo $N; cat /etc/machine-id").stdout.split() for box in boxes]
    assert [identity[:2] for identity in identities] == [
        [b.id, str(n)] for n, b in enumerate(boxes)
    ]
    assert len({identity[2] for identity in identities}) == 3
    boxes[0].delete()
    assert ready(platform, 2).isdisjoint(box.id for box in boxes)
    eventually(lambda: (pool := platform.client.pools.get("warm")).hits == 2 and pool.misses == 1)


def test_a_claimed_vm_gets_its_owners_network_policy(platform):
    (waiting,) = filled(platform, 1)
    box = platform.create(network={"mode": "allowlist", "allow": ["example.com"]})
    assert (box.id, box.info.source) == (waiting, "pool")

    box.run("curl -s -m 20 http://elsewhere.test/")

    refused = eventually(lambda: list(box.egress()))
    assert "no entry" in refused[0].rule, "a VM in a pool has the mode `none`"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["without", "cut_off"])
def test_a_create_passes_over_the_pooled_vm_of_a_dead_or_frozen_host(platform, fault):
    (waiting,) = filled(platform, 1)
    host = platform.sql("SELECT host FROM pooled_vms")

    with getattr(platform, fault)(host):
        box = platform.create()

        assert (box.info.host != host, box.run("echo ok").stdout) == (True, "ok\n")
    eventually(lambda: not platform.traces_of(waiting))


@pytest.mark.slow
def test_a_repeated_or_refused_create_costs_the_pool_nothing(platform, api):
    waiting = filled(platform, 2)
    tenant = platform.new_tenant("frugal", max_sandboxes=0)
    with pytest.raises(RateLimitError):
        Sandbox.create(client=tenant)
    with pytest.raises(ForbiddenError):
        tenant.pools.set("mine")

    ids = {api.post("/v1/sandboxes", headers={"Idempotency-Key": "k"}).json()["id"] for _ in "ab"}

    assert len(ids) == 1
    assert waiting - ids <= ready(platform, 2)
    assert ids < waiting


@pytest.mark.slow
def test_a_checkpoints_pool_gives_it_as_it_was_saved(platform):
    with platform.create() as box:
        box.start("while :; do echo >>/dev/shm/ticks; sleep 0.1; done")
        box.run("echo note >/dev/shm/note")
        box.checkpoint("prepared")
    (waiting,) = filled(platform, 1, checkpoint="prepared")
    vmm = platform.vmm_of(waiting)
    eventually(lambda: vmm.cpu_percent(interval=1) == 0)

    assert platform.create().info.source == "snapshot"
    clone = platform.create(checkpoint="prepared")

    assert (clone.id, clone.run("cat /dev/shm/note; hostname").stdout) == (
        waiting,
        f"note\n{waiting}\n",
    )
    ticks = clone.run("wc -l </dev/shm/ticks").stdout
    eventually(lambda: clone.run("wc -l </dev/shm/ticks").stdout != ticks)
    platform.client.delete_checkpoint("prepared")
    eventually(lambda: "no checkpoint" in (platform.client.pools.get("warm").problem or ""))
    eventually(lambda: not platform.sql("SELECT id FROM pooled_vms"))


@pytest.mark.slow
def test_a_pool_follows_its_templates_name_to_a_new_release(platform):
    platform.sql("INSERT INTO template_tags SELECT 'moving', release_id FROM template_tags")
    before = filled(platform, 1, template="moving")

    platform.sql(
        """INSERT INTO template_releases SELECT 'next', release || '{"user": "root"}'
            FROM template_releases;
        UPDATE template_tags SET release_id = 'next' WHERE name = 'moving'"""
    )

    eventually(lambda: ready(platform, 1) != before and not platform.traces_of(*before))
    box = platform.create(template="moving")
    assert (box.info.source, box.run("whoami").stdout) == ("pool", "root\n")


@pytest.mark.slow
def test_pooled_vms_give_way_to_sandboxes(platform, fleet):
    first, *others = [host.name for host in fleet.status().hosts if host.status == "in_service"]
    with platform.create() as box:
        box.suspend()
        for name in others:
            fleet.cordon(name)
        filled(platform, 4)
        assert fleet.status().headroom.pooled_mib == fleet.status().headroom.capacity_mib

        assert box.resume().host == first
        children = box.fork(2)

        assert [child.run("echo ok").stdout for child in children] == ["ok\n"] * 2
        ready(platform, 1)
        eventually(lambda: "No host has" in (platform.client.pools.get("warm").problem or ""))


@pytest.mark.slow
def test_the_target_follows_demand_and_schedules(platform):
    pools = platform.client.pools
    pools.set("warm", min_size=0, max_size=2)
    eventually(lambda: platform.sql("SELECT shape FROM pools"))
    assert pools.get("warm").target == 0

    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: platform.create(), range(4)))
    eventually(lambda: pools.get("warm").target == 2)

    now = datetime.now(UTC)
    window = f"{now - timedelta(hours=1):%H:%M}-{now + timedelta(hours=1):%H:%M} UTC=3"
    platform.cli("pool", "set", "big", "--memory-mib", 4096, "--min", 0, "--schedule", window)
    platform.cli("pool", "set", "big", "--max", 5)
    big = eventually(lambda: (pool := pools.get("big")).target == 3 and pool.problem and pool)
    assert (big.memory_mib, big.max_size, big.problem) == (4096, 5, "No host has 4096 MiB free.")
    assert [pool["name"] for pool in json.loads(platform.cli("pool", "list", "--json").stdout)] == [
        "big",
        "warm",
    ]


@pytest.mark.slow
def test_a_pooled_vm_that_dies_or_is_forgotten_is_replaced(platform):
    dead, forgotten = filled(platform, 2)

    platform.vmm_of(dead).kill()
    platform.sql(f"DELETE FROM pooled_vms WHERE id = '{forgotten}'")

    eventually(lambda: not platform.traces_of(dead) and not platform.traces_of(forgotten))
    assert ready(platform, 2).isdisjoint({dead, forgotten})


@pytest.mark.slow
def test_a_vm_that_a_restored_database_takes_for_pooled_is_never_given_out_again(platform):
    (vm_id,) = filled(platform, 1)
    platform.sql("CREATE TABLE backup AS SELECT * FROM pooled_vms")
    box = platform.create()
    box.run("echo private >note")
    platform.client.pools.delete("warm")
    vmm, host = platform.vmm_of(vm_id), box.info.host

    with platform.without("control"):
        platform.sql(
            f"""CREATE TABLE lost AS SELECT * FROM sandboxes WHERE id = '{vm_id}';
            UPDATE sandboxes SET state = 'deleted', holds_host = false WHERE id = '{vm_id}';
            DELETE FROM sandboxes WHERE id = '{vm_id}';
            INSERT INTO pooled_vms SELECT * FROM backup;
            UPDATE hosts SET last_heartbeat_at = now() - interval '5 s'"""
        )

    eventually(lambda: platform.client.fleet.host(host).unknown_vms == [vm_id])
    assert vmm.is_running()
    assert not platform.sql(f"SELECT id FROM pooled_vms WHERE id = '{vm_id}'")
    platform.sql("INSERT INTO sandboxes SELECT * FROM lost; DROP TABLE lost, backup")
    assert box.run("cat note").stdout == "private\n"


@pytest.mark.slow
def test_a_create_that_finds_its_checkpoints_vm_dead_restores_another(platform):
    with platform.create() as box:
        box.checkpoint("prepared")
    (dead,) = filled(platform, 1, checkpoint="prepared")
    host = platform.sql("SELECT host FROM pooled_vms")

    with platform.without(host):
        clone = platform.create(checkpoint="prepared")

    assert (clone.info.source, clone.run("echo ok").stdout) == ("snapshot", "ok\n")
    assert [info.id for info in platform.client.list_sandboxes()] == [clone.id]
    eventually(lambda: not platform.traces_of(dead))
