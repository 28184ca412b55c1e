"""Resumes, rollbacks and recoveries: which host is used, and what is kept when they fail."""

import asyncio

import pytest

from fireyard import ConflictError, RateLimitError, UnavailableError
from fireyard.control.controllers import clean_up, evacuation, storage
from fireyard.model.errors import Code
from fireyard.model.volumes import Versions
from fireyard.store.fleet import host_status
from harness.control import ScriptedWorker
from harness.waiting import until

DAY = 24 * 3600
DAMAGED = ConflictError(Code.SNAPSHOT_DAMAGED, "The base cannot be used.")
STORE_IS_DOWN = UnavailableError(Code.STORAGE_FAILED, "The object store is down.")
DATA = [{"name": "data", "path": "/data"}]


class RecordingWorker(ScriptedWorker):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.forced = []

    async def answer(self, call, request):
        if call == "start":
            self.placement = await request.json()
        elif call == "capture":
            self.forced.append((await request.json())["is_forced"])
        return await super().answer(call, request)


@pytest.fixture
async def control(start_control):
    """Two hosts, with room for one sandbox each."""
    control = await start_control()
    for _ in range(2):
        await control.add_worker(max_sandboxes=1, kind=RecordingWorker)
    return control


async def crash(control, box):
    host = control.workers[box.info.host]
    host.vms[box.id] = host.vms[box.id].model_copy(update={"status": "broken", "reason": "Panic."})
    await host.send_heartbeat()
    await control.settle()
    assert (await box.refresh()).state == "failed"


async def column(control, box, name):
    return await control.database.value(f"SELECT {name} FROM sandboxes WHERE id = :id", id=box.id)


async def stored_bytes(control):
    return await control.database.value("SELECT sum(used_stored_bytes) FROM organisations")


async def versions(control):
    query = "SELECT jsonb_object_agg(name, version) FROM volumes"
    return await control.database.value(query) or {}


async def test_a_copy_that_a_host_finishes_after_its_row_is_gone_is_removed(control):
    box, host = await control.create(), control.workers["host-1"]
    await box.suspend()
    late = dict(host.snapshots)
    await box.delete()
    await control.heartbeats()
    await control.advance(2 * DAY)
    await control.reconcile(storage.collect_garbage)
    assert await control.database.value("SELECT count(*) FROM snapshots") == 0

    host.snapshots |= late
    await host.send_heartbeat()

    assert host.snapshots == {}


async def test_a_resume_that_finds_damage_tries_the_next_host(control):
    box = await control.create()
    await box.suspend()
    control.workers["host-1"].fail_next("start", DAMAGED)

    assert (await box.resume()).host == "host-2"


async def test_a_resume_prefers_the_host_that_made_the_snapshot_to_the_last_one_tried(control):
    box, other = await control.create(), control.workers["host-2"]
    await box.suspend()
    blocker = await control.create()
    other.fail_next("start", DAMAGED, times=2)
    with pytest.raises(ConflictError, match="base cannot be used"):
        await box.resume()
    await blocker.delete()

    assert ((await box.resume()).host, other.count("start")) == ("host-1", 1)


async def test_a_delete_has_the_host_verify_a_volume_that_has_not_changed(start_control):
    class NeverWrites(ScriptedWorker):
        def _new_versions(self, request):
            return Versions(ids=["unchanged"])

    control = await start_control()
    host = await control.add_worker(kind=NeverWrites)
    await control.client.volumes.create("data")
    box = await control.create(volumes=DATA)
    await box.checkpoint("saved")

    await box.delete()

    assert host.count("store_detached") == 1


async def test_a_move_is_forced_after_one_has_failed(control):
    box, host = await control.create(), control.workers["host-1"]
    host.fail_next("capture", UnavailableError(Code.STORAGE_FAILED, "The flush stalled."), times=2)
    await control.client.fleet.drain("host-1")

    for _ in range(2):
        await control.reconcile(evacuation.evacuate_hosts)
        await control.advance(control.settings.save_retry_seconds + 1)

    assert ((await box.refresh()).host, host.forced) == ("host-2", [False, False, True])


async def test_a_failed_sandbox_boots_its_disk_on_any_host_with_room(control):
    box = await control.create()
    await crash(control, box)
    with pytest.raises(ConflictError, match=f"`fireyard sandbox resume {box.id} --from-disk`"):
        await box.resume()
    await control.create()  # It takes the room on the failed sandbox's host.

    resumed = await box.resume(from_disk=True)

    assert (resumed.state, resumed.reason, resumed.host) == ("running", None, "host-2")
    restore = control.workers["host-2"].placement["restore"]
    assert restore["from_disk"]
    assert [restore["source"]["id"]] == list(control.workers["host-1"].snapshots)
    await control.heartbeats()
    assert box.id not in control.workers["host-1"].vms
    assert await stored_bytes(control) == 0


async def test_a_disk_that_does_not_boot_leaves_both_ways_back_open(control):
    box = await control.create()
    await box.checkpoint("saved")
    saved = await column(control, box, "snapshot_id")
    await crash(control, box)
    for host in control.workers.values():
        host.fail_next("start", ConflictError(Code.SANDBOX_FAILED, "It did not boot."))

    with pytest.raises(ConflictError, match="still failed"):
        await box.resume(from_disk=True)

    with pytest.raises(ConflictError, match=r"--from-disk.*--recover"):
        await box.resume()
    host = (await box.resume(recover=True, from_disk=True)).host
    assert control.workers[host].placement["restore"]["source"]["id"] == saved
    assert await column(control, box, "disk_snapshot_id") is None


async def test_from_disk_never_falls_back_to_an_older_save(control):
    box = await control.create()
    await box.checkpoint("saved")
    await crash(control, box)
    del control.workers["host-1"].vms[box.id]

    with pytest.raises(ConflictError, match=r"disk no longer exists.*--recover") as error:
        await box.resume(from_disk=True)

    assert "--from-disk" not in error.value.detail
    assert (await box.resume(recover=True)).state == "running"


async def test_a_host_does_not_end_until_its_failed_sandboxes_disks_are_stored(control):
    box, host = await control.create(), control.workers["host-1"]
    await crash(control, box)
    await control.database.value("UPDATE hosts SET instance_id = 'i-' || name")
    await control.client.fleet.drain("host-1", retire=True)

    async def try_to_end():
        await control.reconcile(evacuation.evacuate_hosts)
        (row,) = [
            row for row in await control.services.scheduler.list_hosts() if row.name == "host-1"
        ]
        return row.problem, await host_status.begin_ending(control.database, row, 60)

    host.fail_next("store", STORE_IS_DOWN)
    await try_to_end()
    problem, has_ended = await try_to_end()
    assert (box.id in problem, has_ended) == (True, False)
    await control.advance(control.settings.save_retry_seconds + 1)
    assert await try_to_end() == (None, True)

    with host.frozen():
        await control.advance(120)
        await control.reconcile(clean_up.notice_lost_hosts)
        await control.client.fence_host("host-1")
        assert (await box.resume(from_disk=True)).host == "host-2"


async def test_a_stored_disk_is_deleted_when_its_retention_is_over(control):
    box = await control.create()
    await box.checkpoint("saved")
    before = await stored_bytes(control)
    await crash(control, box)
    await control.advance(DAY - 60)
    await control.client.fleet.drain("host-1")
    await control.reconcile(evacuation.evacuate_hosts)
    assert await stored_bytes(control) > before

    await control.advance(120)
    await control.reconcile(clean_up.expire_old_sandboxes)
    await control.advance(5)
    await control.reconcile(clean_up.finish_abandoned_operations)

    assert (await stored_bytes(control), control.workers["host-1"].vms) == (before, {})
    assert (await box.resume(recover=True)).state == "running"


async def test_a_running_sandbox_keeps_its_room_through_a_rollback(control):
    box, host = await control.create(), control.workers["host-1"]
    await box.checkpoint("early")
    await control.create()
    await control.client.fleet.cordon("host-1")

    with host.blocking("start"):
        rollback = asyncio.create_task(box.rollback("early"))
        await until(lambda: rollback.done() or host.count("start") == 2)
        assert [found.used_sandboxes async for found in control.client.list_hosts()] == [1, 1]

    assert ((await rollback).state, box.info.host) == ("running", "host-1")


@pytest.mark.parametrize(("most", "error"), [(1, RateLimitError), (9, UnavailableError)])
async def test_a_rollback_with_no_room_or_quota_changes_nothing(control, most, error):
    tenant = await control.new_tenant("tenant", max_sandboxes=most)
    box = await control.create(tenant)
    await box.checkpoint("early")
    await box.suspend()
    present = await column(control, box, "snapshot_id")
    await control.create(tenant)
    if most > 1:
        await control.create(tenant)

    with pytest.raises(error):
        await box.rollback("early")

    assert await column(control, box, "snapshot_id") == present


async def test_a_rollback_moves_to_a_host_with_a_good_copy(control):
    box = await control.create()
    await box.checkpoint("early")
    control.workers["host-1"].fail_next("fetch", DAMAGED, times=2)

    assert (await box.rollback("early")).host == "host-2"
    assert control.workers["host-1"].vms == {}


async def test_a_rollback_keeps_a_volumes_newer_data_in_a_backup(control):
    await control.client.volumes.create("data")
    box, host = await control.create(volumes=DATA), control.workers["host-1"]
    await box.checkpoint("early")
    early = (await versions(control))["data"]
    host.fail_next("store", STORE_IS_DOWN)
    with pytest.raises(UnavailableError):
        await box.rollback("early")
    assert (await column(control, box, "timeline"), box.info.state) == (0, "running")

    await box.rollback("early")

    found = await versions(control)
    assert found.pop("data") == early
    ((backup, version),) = found.items()
    assert [version] == list(host.snapshots.values())[-1].volumes != [early]
    assert any([backup in event.detail async for event in box.events()])


async def test_a_recovery_backs_up_volume_data_that_only_the_left_disk_has(control):
    await control.client.volumes.create("data")
    box, host = await control.create(volumes=DATA), control.workers["host-1"]
    await box.checkpoint("early")
    await crash(control, box)
    at_failure = (await versions(control))["data"]

    await box.resume(recover=True)

    (on_left_disk,) = list(host.snapshots.values())[-1].volumes
    found = await versions(control)
    assert found.pop("data") not in found.values()
    assert set(found.values()) == {at_failure, on_left_disk}


async def test_old_backups_go_automatically_unless_a_sandbox_has_mounted_them(control):
    await control.client.volumes.create("data")
    box = await control.create(volumes=DATA)
    await box.checkpoint("early")
    await box.rollback("early")
    (mounted,) = set(await versions(control)) - {"data"}
    await (await control.create(volumes=[{"name": mounted, "path": "/old"}])).delete()

    for _ in range(4):
        await box.rollback("early")

    assert len(set(await versions(control)) - {"data", mounted}) == 3
    await box.delete()
    await control.client.volumes.delete("data")
    assert list(await versions(control)) == [mounted]
