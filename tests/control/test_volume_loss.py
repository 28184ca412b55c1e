"""When a volume's data is lost, every reply says so, and so does the timeline."""

import asyncio

import pytest

from fireyard import AsyncClient, FireyardError
from fireyard.model.errors import Code, GuestError, UnavailableError
from harness.control import ScriptedWorker
from harness.waiting import until


class Unflushing(ScriptedWorker):
    """Its guests do not flush their disks while `is_stuck`."""

    is_stuck = True

    async def answer(self, call, request):
        reply = await super().answer(call, request)
        if self.is_stuck and call == "capture" and not (await request.json())["is_forced"]:
            raise UnavailableError(Code.STORAGE_FAILED, "The guest did not flush its disks.")
        if call in ("capture", "detach_volumes"):
            return reply.model_copy(update={"is_unflushed": self.is_stuck})
        return reply


async def new_writer(control, **mount):
    await control.client.volumes.create("data")
    return await control.create(volumes=[{"name": "data", "path": "/data", **mount}])


async def fence(control, host):
    with control.workers[host].frozen():
        await control.advance(16)
        return await control.client.fence_host(host)


async def losses_of(box):
    return [event.detail async for event in box.events() if event.kind == "volume_data_lost"]


async def assert_lost(work, cause):
    with pytest.raises(FireyardError, match=cause) as raised:
        await work
    assert (raised.value.status, raised.value.code) == (409, "volume_data_lost")


async def test_a_fence_a_delete_and_the_timeline_all_name_the_lost_volume(control):
    box = await new_writer(control)
    saved_at = (await control.client.volumes.save("data")).saved_at
    cause = f"Volume data has only what was saved at {saved_at:%F %T} UTC"

    fenced = await fence(control, "host-1")

    assert [(v.name, v.writer, v.saved_at) for v in fenced.lost_volumes] == [
        ("data", box.id, saved_at)
    ]
    for _ in range(2):  # A retry must not turn the loss into a success.
        await assert_lost(box.delete(), cause)
    (event,) = await losses_of(box)
    assert cause in event
    assert (await control.client.volumes.get("data")).writer is None


async def test_a_delete_that_is_waiting_when_the_host_is_fenced_reports_the_loss(control):
    box, host = await new_writer(control), control.workers["host-1"]
    host.fail_next("detach_volumes", UnavailableError(Code.HOST_UNREACHABLE, "Refused."), 10**4)
    deleting = asyncio.create_task(box.delete())
    await until(lambda: host.count("detach_volumes"))

    await fence(control, "host-1")

    await assert_lost(deleting, "never saved")


@pytest.mark.parametrize("harmless", ["a reader", "a suspended writer"])
async def test_a_fence_loses_nothing_of(control, harmless):
    box = await new_writer(control, read_only=harmless == "a reader")
    if harmless == "a suspended writer":
        await box.suspend()

    assert (await fence(control, "host-1")).lost_volumes == []

    await box.delete()
    assert await losses_of(box) == []


async def test_a_recovered_sandbox_is_deleted_without_complaint(control):
    box = await new_writer(control)
    await box.checkpoint()
    await fence(control, "host-1")
    await box.resume(recover=True)

    await box.delete()

    assert len(await losses_of(box)) == 1


async def test_a_delete_says_so_if_the_vm_ended_unflushed(start_control):
    control = await start_control()
    await control.add_worker(kind=Unflushing)
    box = await new_writer(control)

    await assert_lost(box.delete(), "without flushing")

    assert len(await losses_of(box)) == 1


async def test_only_a_rescue_saves_an_unflushed_guest_and_a_resume_makes_it_whole(start_control):
    control = await start_control()
    host = await control.add_worker(kind=Unflushing)
    box = await new_writer(control)
    with pytest.raises(FireyardError, match="did not flush"):
        await box.suspend()
    host.usage = host.usage.model_copy(
        update={"pressure": "short", "short_of": "memory", "heaviest": [box.id]}
    )
    await control.advance(61)

    await control.reconcile()

    assert (await box.refresh()).state == "suspended"
    await assert_lost(control.client.volumes.save("data"), "snapshot's memory")
    host.is_stuck, host.usage = False, host.usage.model_copy(update={"pressure": "none"})
    await control.heartbeats()
    await box.resume()
    await control.client.volumes.save("data")
    assert (await box.refresh()).volume_loss is None


async def test_neither_a_save_nor_a_delete_succeeds_after_a_write_error(start_control):
    class Faulty(ScriptedWorker):
        async def answer(self, call, request):
            reply = await super().answer(call, request)
            is_save = call in ("capture", "detach_volumes")
            return reply.model_copy(update={"has_lost_writes": True}) if is_save else reply

    control = await start_control()
    await control.add_worker(kind=Faulty)
    box = await new_writer(control)

    await assert_lost(control.client.volumes.save("data"), "write to one of its disks failed")
    await assert_lost(box.delete(), "write to one of its disks failed")


async def test_the_sdk_does_not_hide_a_write_error_by_retrying(control):
    box = await control.create(AsyncClient(control.url, control.api_key))
    control.workers["host-1"].fail_next("capture", GuestError(Code.DISK_WRITE_FAILED, "Lost."))

    with pytest.raises(GuestError) as raised:
        await box.suspend()

    assert raised.value.code == "disk_write_failed"
    assert (await box.refresh()).state == "running"
    assert await control.cli("sandbox", "suspend", box.id) == "suspended\n"
