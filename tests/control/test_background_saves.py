"""Every sandbox that has changed is saved in the background, unless its owner turns that off."""

import pytest

from fireyard import RateLimitError, UnavailableError
from fireyard.control.controllers import background_saves, idle, storage
from fireyard.model.errors import Code
from fireyard.store.lifecycle.background_saves import count_behind
from harness.storage_walk import DAY, charged_bytes
from harness.waiting import until


async def saves_after(control, seconds):
    await control.advance(seconds)
    await control.reconcile(background_saves.save_changed_sandboxes)
    return sum(worker.count("store") for worker in control.workers.values())


async def test_by_default_a_lost_host_costs_at_most_five_minutes(control):
    box = await control.create()

    assert [await saves_after(control, seconds) for seconds in (290, 11, 290, 11)] == [0, 1, 1, 2]

    await control.advance(100)
    assert box.info.checkpoint_every == 300
    assert 100 <= (await box.refresh()).save_age_seconds < 200
    assert [found.name async for found in control.client.list_checkpoints()] == ["periodic"]
    with control.workers[box.info.host].frozen():
        await control.advance(100)
        await control.reconcile()
        assert (await control.client.fence_host(box.info.host)).recoverable == [box.id]
        assert (await box.resume(recover=True)).state == "running"
    await box.delete()
    assert [found async for found in control.client.list_checkpoints()] == []


async def test_the_interval_can_be_changed_or_turned_off(control):
    box = await control.create(checkpoint_every=None)
    assert (box.info.checkpoint_every, await saves_after(control, 9000)) == (None, 0)

    await box.update(checkpoint_every=10)
    assert [await saves_after(control, 11) for _ in range(2)] == [1, 2]

    await box.update(checkpoint_every=None)
    assert await saves_after(control, 9000) == 2


async def test_a_sandbox_of_release_010_gets_the_default_until_its_owner_chooses(control):
    box = await control.create()
    await control.database.value(
        "UPDATE sandboxes SET checkpoint_every = NULL, has_default_saves = DEFAULT"
    )
    (listed,) = [info async for info in control.client.list_sandboxes()]
    assert (listed.checkpoint_every, await saves_after(control, 301)) == (300, 1)

    await box.update(checkpoint_every=None)

    assert (box.info.checkpoint_every, await saves_after(control, 301)) == (None, 1)


async def test_an_unchanged_or_paused_sandbox_is_not_saved_again_and_is_not_behind(control):
    quiet, paused = await control.create(), await control.create()
    await paused.pause()
    assert await saves_after(control, 301) == 2
    control.workers[quiet.info.host].unchanged.add(quiet.id)

    assert await saves_after(control, 3000) == 2

    assert (await quiet.refresh()).save_age_seconds < 100
    assert await count_behind(control.database, 300) == 0


async def test_the_interval_starts_again_at_a_resume(control):
    box = await control.create()
    await box.suspend()
    await control.advance(9000)
    await box.resume()

    assert [await saves_after(control, seconds) for seconds in (1, 300)] == [1, 2]


async def test_saves_that_keep_failing_are_counted_as_behind(control):
    box = await control.create()
    down = UnavailableError(Code.STORAGE_FAILED, "The object store failed.")
    control.workers[box.info.host].fail_next("store", down, times=3)

    assert [await saves_after(control, seconds) for seconds in (301, 1, 70, 300)] == [1, 1, 2, 3]
    assert await count_behind(control.database, 300) == 1

    await saves_after(control, 70)
    assert await count_behind(control.database, 300) == 0


async def test_a_background_save_is_not_activity(control):
    box = await control.create(idle={"pause_after": 500})

    for _ in range(2):
        await saves_after(control, 301)
        await control.reconcile(idle.apply_idle_policies)

    assert (await box.refresh()).state == "paused"


async def test_background_saves_neither_use_nor_need_quota(control):
    tenant = await control.new_tenant("tenant")
    await tenant.volumes.create("data", size_mib=64)
    box = await control.create(tenant, volumes=[{"name": "data", "path": "/data"}])
    await control.client.set_quota("tenant", max_stored_mib=0)
    with pytest.raises(RateLimitError):
        await box.checkpoint()

    assert await saves_after(control, 301) == 1

    assert (await tenant.volumes.get("data")).saved_at
    assert (await box.refresh()).saved_at
    assert await charged_bytes(control) == 0
    assert (await control.create(tenant)).info.state == "running"


async def test_a_background_save_is_charged_once_nothing_will_replace_it(control):
    await control.client.volumes.create("data", size_mib=64)
    box = await control.create(volumes=[{"name": "data", "path": "/data"}])
    await saves_after(control, 301)
    with control.workers[box.info.host].frozen():
        await control.advance(100)
        await control.reconcile()
        await control.client.fence_host(box.info.host)
    charged = []
    for seconds in (0, DAY + 1):
        await control.advance(seconds)
        await control.reconcile(storage.collect_garbage)
        charged.append(await charged_bytes(control))
    await control.http.delete(f"/v1/sandboxes/{box.id}")
    await control.reconcile(storage.collect_garbage)

    assert charged[0] == 0 < charged[1]
    assert (
        await charged_bytes(control) == (await control.client.volumes.get("data")).stored_bytes > 0
    )


async def test_a_host_saves_a_few_at_once_and_keeps_room_for_other_tenants(start_control):
    control = await start_control()
    host = await control.add_worker()
    for _ in range(12):
        await control.create()
    await control.advance(301)

    with host.blocking("store"):
        await background_saves.save_changed_sandboxes(control.services)
        await until(lambda: host.count("store") == 6)
        quiet = await control.create(await control.new_tenant("quiet"), checkpoint_every=1)
        await control.advance(2)
        await background_saves.save_changed_sandboxes(control.services)
        await until(lambda: ("store", quiet.id) in host.calls)
        assert host.count("store") == 7
    await control.settle()

    assert await saves_after(control, 0) == 13


async def test_the_periodic_checkpoint_has_the_size_of_its_latest_save(control):
    box = await control.create()
    await saves_after(control, 301)
    await box.suspend()
    await box.resume(from_disk=True, vcpus=2, memory_mib=1024, disk_mib=9000)

    await saves_after(control, 301)

    (saved,) = [found async for found in control.client.list_checkpoints()]
    assert (saved.vcpus, saved.memory_mib, saved.disk_mib) == (2, 1024, 9000)
