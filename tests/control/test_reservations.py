"""A resume that found no room has the first claim on new room, and on nothing else."""

import pytest

from fireyard import FireyardError

LARGE = 8000  # Of a host's 8,192 MiB.


async def suspended(control, client, count):
    boxes = []
    for _ in range(count):
        boxes.append(box := await control.create(client, memory_mib=LARGE))
        await box.suspend()
    return boxes


async def one_on_each_host(control):
    first = await control.create()
    await control.client.fleet.cordon("host-1")
    second = await control.create()
    await control.client.fleet.uncordon("host-1")
    return first, second


async def refuse(*boxes):
    for box in boxes:
        with pytest.raises(FireyardError, match="no room"):
            await box.resume()


async def hosts_given_to_creates(control, count):
    return {(await control.create()).info.host for _ in range(count)}


@pytest.mark.parametrize("quota", [1, None])
async def test_resumes_that_fit_nowhere_stop_no_create_and_no_pool(control, quota):
    waiting = await suspended(control, await control.new_tenant("a", max_sandboxes=quota), 2)
    await one_on_each_host(control)
    await control.client.pools.set("default", min_size=1, max_size=1)
    await control.reconcile()

    await refuse(*waiting)

    assert [(await control.create()).info.source for _ in range(2)] == ["pool", "snapshot"]


async def test_new_room_is_kept_for_the_resume_and_other_hosts_still_take_creates(control):
    (waiting,) = await suspended(control, control.client, 1)
    first, _ = await one_on_each_host(control)
    await control.client.pools.set("default", min_size=1, max_size=1)
    await control.reconcile()
    assert len(control.workers["host-1"].vms) == 2
    await refuse(waiting)

    await first.delete()

    assert await hosts_given_to_creates(control, 15) == {"host-2"}
    with pytest.raises(FireyardError, match="waiting to resume"):
        await control.create()
    assert (await waiting.resume()).host == "host-1"


async def test_a_reservation_ends_when_its_caller_stops_retrying(control):
    waiting = await suspended(control, control.client, 1)
    first, _ = await one_on_each_host(control)
    await refuse(*waiting)
    await first.delete()

    await control.advance(16)

    assert (await control.create(memory_mib=LARGE)).info.host == "host-1"


@pytest.mark.parametrize(
    "quota", [{"max_sandboxes": 1}, {"max_memory_mib": LARGE}, {"max_vcpus": 1}]
)
async def test_a_resume_that_its_quota_would_refuse_reserves_nothing(control, quota):
    tenant = await control.new_tenant("a", **quota)
    waiting = await suspended(control, tenant, 1)
    blocker = await control.create(memory_mib=LARGE)
    await control.create(tenant)
    await refuse(*waiting)

    await blocker.delete()

    assert (await control.create(memory_mib=LARGE)).info.host == "host-1"


async def test_a_host_that_cannot_load_the_snapshot_is_not_reserved(start_control):
    control = await start_control()
    await control.add_worker()
    waiting = await suspended(control, control.client, 1)
    await control.client.fleet.cordon("host-1")
    await control.add_worker(cpu_model="another")

    await refuse(*waiting)

    assert (await control.create()).info.host == "host-2"
