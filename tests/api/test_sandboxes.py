import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fireyard import NotFoundError, Sandbox, State
from harness.http import assert_problem
from harness.platform import VMM, is_alive
from harness.waiting import eventually


def unique():
    return os.urandom(6).hex()


def test_a_new_sandbox_is_a_restored_snapshot_on_a_reflinked_disk(platform, api):
    with platform.create() as older:
        reply = api.post("/v1/sandboxes")
        body = reply.json()
        with Sandbox.connect(body["id"], client=platform.client) as box:
            assert reply.status_code == 201
            assert (body["state"], body["vmm"]) == ("running", VMM)
            assert body["host"] == "worker-1"
            # Two cold boots would not start their agents in the same tick, at the same address.
            birth = "cut -d' ' -f22,28 /proc/$PPID/stat"
            assert box.run(birth, user="root").stdout == older.run(birth, user="root").stdout
            assert box.run("uname -n").stdout == f"{box.id}\n"
            disk = platform.traces_of(box.id)[-1] / "root/root.ext4"
            usage = os.popen(f"btrfs filesystem du --raw -s {disk}").read().split()
            total, exclusive = int(usage[-4]), int(usage[-3])
            assert exclusive < total / 10


@pytest.mark.slow
def test_a_sandbox_has_the_size_that_was_asked(platform):
    with platform.create(vcpus=2, memory_mib=384, disk_mib=1500) as box:
        script = "nproc; free -m | awk '/Mem/ {print $2}'; df -m --output=size / | tail -1"
        cpus, memory, disk = map(int, box.run(script).stdout.split())

    assert cpus == 2
    assert 320 < memory <= 384
    assert 1400 < disk <= 1500


def test_environment_travels_with_each_command_and_is_never_shown(platform, api):
    with platform.create(env={"A": "sandbox", "B": "sandbox"}) as box:
        assert box.run("echo $A $B", env={"B": "command"}).stdout == "sandbox command\n"
        assert "env" not in api.get(f"/v1/sandboxes/{box.id}").json()

        box.update(env={"B": "changed"})

        assert box.run("echo $A $B").stdout == "changed\n"


@pytest.mark.slow
def test_lists_are_filtered_and_paged(platform, api):
    run = f"{unique()}'; DROP TABLE sandboxes; -- = é"
    boxes = [platform.create(metadata={"run": run, "n": str(n)}) for n in range(3)]
    boxes[1].update(metadata={"run": run, "n": "one"})

    def ids(**filters):
        return [info.id for info in platform.client.list_sandboxes(**filters)]

    first = api.get("/v1/sandboxes", params={"metadata": f"run={run}", "limit": 2}).json()
    rest = api.get(
        "/v1/sandboxes", params={"metadata": f"run={run}", "cursor": first["next_cursor"]}
    ).json()
    assert [item["id"] for item in first["items"] + rest["items"]] == [b.id for b in boxes[::-1]]
    assert (len(first["items"]), rest["next_cursor"]) == (2, None)
    assert ids(metadata={"run": run, "n": "one"}) == [boxes[1].id]
    for box in boxes:
        box.delete()
    assert ids(metadata={"run": run}) == []
    assert len(ids(metadata={"run": run}, states=[State.DELETED])) == 3


def test_leaving_the_block_deletes_the_sandbox_and_all_trace_of_it(platform):
    with platform.create() as box:
        assert platform.traces_of(box.id)

    assert not platform.traces_of(box.id)
    with pytest.raises(NotFoundError, match="was deleted"):
        box.run("true")
    box.delete()


@pytest.mark.slow
def test_concurrent_creates_with_one_key_make_one_sandbox(platform, api):
    headers, body = {"Idempotency-Key": unique()}, {"metadata": {"run": unique()}}

    with ThreadPoolExecutor(6) as pool:
        replies = list(
            pool.map(lambda _: api.post("/v1/sandboxes", json=body, headers=headers), range(6))
        )

    assert {(reply.status_code, reply.json()["state"]) for reply in replies} == {(201, "running")}
    (made,) = platform.client.list_sandboxes(metadata=body["metadata"])
    assert {reply.json()["id"] for reply in replies} == {made.id}
    assert_problem(
        api.post("/v1/sandboxes", json={}, headers=headers), 409, "idempotency_key_reused"
    )
    api.delete(f"/v1/sandboxes/{made.id}")


def start_slow_create(platform, pool, api, memory_mib):
    """A size that is new needs a boot first, which leaves time to interfere."""
    body = {"memory_mib": memory_mib, "metadata": {"run": unique()}}
    reply = pool.submit(api.post, "/v1/sandboxes", json=body)
    (info,) = eventually(lambda: list(platform.client.list_sandboxes(metadata=body["metadata"])))
    assert info.state == State.CREATING
    return reply, info


@pytest.mark.slow
def test_deleting_a_sandbox_that_is_still_being_created_leaves_nothing(platform, api):
    with ThreadPoolExecutor() as pool:
        reply, info = start_slow_create(platform, pool, api, memory_mib=302)

        assert api.delete(f"/v1/sandboxes/{info.id}").status_code == 204

        assert_problem(reply.result(), 409, "sandbox_deleted")
    assert_problem(api.get(f"/v1/sandboxes/{info.id}"), 404, "sandbox_not_found")
    eventually(
        lambda: platform.sql(f"SELECT holds_host FROM sandboxes WHERE id = '{info.id}'") == "f"
    )
    assert not platform.traces_of(info.id)


@pytest.mark.slow
def test_a_create_is_finished_after_control_dies_in_the_middle_of_it(platform, api):
    with ThreadPoolExecutor() as pool:
        _, info = start_slow_create(platform, pool, api, memory_mib=304)
        platform.kill("control")

    with Sandbox.connect(info.id, client=platform.client) as box:
        assert box.run("echo finished").stdout == "finished\n"


def test_a_create_is_undone_after_its_worker_dies_in_the_middle_of_it(platform, api):
    with ThreadPoolExecutor() as pool:
        reply, info = start_slow_create(platform, pool, api, memory_mib=306)
        eventually(lambda: platform.cgroups("/base-*"))
        platform.kill("worker-1")

        assert_problem(reply.result(), 503, "no_capacity")
    eventually(
        lambda: platform.sql(f"SELECT holds_host FROM sandboxes WHERE id = '{info.id}'") == "f"
    )
    assert not platform.traces_of(info.id) + platform.traces_of("base-*")


@pytest.mark.slow
def test_with_its_worker_away_a_sandbox_gives_503_and_can_still_be_deleted(platform, api, box):
    with platform.without("worker-1"):
        assert_problem(api.get(f"/v1/sandboxes/{box.id}/commands"), 503, "host_unreachable")
        box.delete()
        assert platform.traces_of(box.id)

    eventually(lambda: not platform.traces_of(box.id))
    eventually(lambda: next(platform.client.list_hosts()).is_ready)


@pytest.mark.slow
def test_sandboxes_outlive_a_crash_of_postgresql(platform, api, box):
    counter = box.start("sleep 9999")

    with platform.without("postgres"):
        eventually(lambda: api.get("/readyz").status_code == 503)
        assert_problem(api.get("/v1/sandboxes"), 503, "database_unavailable")
        assert api.get("/healthz").status_code == 200

    assert counter.info().exit is None


@pytest.mark.slow
def test_a_vm_that_the_database_does_not_know_is_reported_and_left_running(platform, box):
    vmm = platform.vmm_of(box.id)
    rename = """SET session_replication_role = replica;  -- Its timeline refers to it.
        UPDATE sandboxes SET id = '{}', state_changed_at = now() + '1h' WHERE id = '{}'"""
    platform.sql(rename.format("hidden", box.id))
    try:
        eventually(lambda: next(platform.client.list_hosts()).unknown_vms == [box.id])
        assert is_alive(vmm)
    finally:
        platform.sql(rename.format(box.id, "hidden"))

    assert box.run("echo alive").stdout == "alive\n"


@pytest.mark.slow
def test_a_failed_sandbox_is_deleted_and_then_forgotten_when_its_time_is_up(platform):
    box = platform.create()

    def age(state):
        eventually(
            lambda: (
                "UPDATE 1"
                in platform.sql(
                    f"UPDATE sandboxes SET state_changed_at = now() - interval '8 days' "
                    f"WHERE id = '{box.id}' AND state = '{state}' AND operation IS NULL"
                )
            )
        )

    platform.vmm_of(box.id).kill()
    age("failed")
    eventually(lambda: not platform.traces_of(box.id))
    age("deleted")

    eventually(lambda: platform.sql(f"SELECT count(*) FROM sandboxes WHERE id = '{box.id}'") == "0")
