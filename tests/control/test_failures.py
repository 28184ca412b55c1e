"""Lost hosts, dead VMs, and requests that race."""

import asyncio

import pytest

from fireyard import ConflictError, FireyardError
from fireyard.model.hosts import VmReport
from harness.http import assert_problem

DAY = 24 * 3600


async def test_a_lost_hosts_sandboxes_can_be_recovered_only_after_a_fence(control):
    box, unsaved, lost = await control.create(), await control.create(), control.workers["host-1"]
    await box.checkpoint()
    with pytest.raises(ConflictError, match="still reporting"):
        await control.client.fence_host("host-1")
    with lost.frozen():
        await control.advance(61)
        await control.reconcile()
        assert "is lost" in (await box.refresh()).reason
        assert (await box.resume(recover=True)).host == "host-1"

        fenced = await control.client.fence_host("host-1")

        assert (fenced.recoverable, fenced.never_saved) == ([box.id], [unsaved.id])
        with pytest.raises(ConflictError, match="never saved"):
            await unsaved.resume(recover=True)
        assert (await box.resume(recover=True)).host == "host-2"
    await control.heartbeats()
    assert lost.vms == {}


async def test_a_failed_sandbox_is_deleted_and_then_forgotten_when_its_time_is_up(control):
    box, host = await control.create(), control.workers["host-1"]
    host.vms[box.id] = VmReport(generation=1, status="broken", reason="Its kernel panicked.")

    async def state_after(seconds):
        await control.advance(seconds)
        await control.settle()
        await control.reconcile()
        await control.advance(3)
        await control.reconcile()
        return await control.database.value("SELECT state FROM sandboxes")

    assert (await state_after(0), box.id in host.vms) == ("failed", True)
    assert (await state_after(DAY), box.id in host.vms) == ("deleted", False)
    assert await state_after(7 * DAY) is None


async def test_a_vm_that_the_database_does_not_know_is_reported_and_left_running(control):
    host = control.workers["host-1"]
    host.vms["stranger"] = VmReport(generation=1, status="running")

    await control.heartbeats()
    await control.reconcile()

    assert (await control.client.fleet.host("host-1")).unknown_vms == ["stranger"]
    assert "stranger" in host.vms


async def test_concurrent_creates_with_one_key_make_one_sandbox(control):
    def create(body):
        return control.http.post("/v1/sandboxes", json=body, headers={"Idempotency-Key": "k"})

    replies = await asyncio.gather(*(create({}) for _ in range(6)))

    (made,) = [info.id async for info in control.client.list_sandboxes()]
    outcomes = {(r.status_code, r.json()["id"], r.json()["state"]) for r in replies}
    assert outcomes == {(201, made, "running")}
    assert_problem(await create({"vcpus": 2}), 409, "idempotency_key_reused")


@pytest.mark.parametrize("with_delete", [False, True])
async def test_concurrent_requests_leave_one_sandbox_in_one_state(control, with_delete):
    box = await control.create()

    async def repeat(action):
        for _ in range(3):
            await action()

    async def delete_later():
        await box.suspend()
        await box.delete()

    requests = [repeat(action) for action in (box.suspend, box.resume, box.pause) * 2]
    requests += [delete_later()] if with_delete else []
    errors = filter(None, await asyncio.gather(*requests, return_exceptions=True))

    codes = {error.code if isinstance(error, FireyardError) else error for error in errors}
    assert codes <= ({"sandbox_not_found"} if with_delete else set())
    if not with_delete:
        await box.resume()
    await control.settle()
    await control.heartbeats()
    kept = 0 if with_delete else 1
    assert sum(len(worker.vms) for worker in control.workers.values()) == kept
    assert sum(len(worker.snapshots) for worker in control.workers.values()) == kept
    assert sum([host.used_sandboxes async for host in control.client.list_hosts()]) == kept
