"""Each change of state, and what it asks of the hosts."""

import pytest

from fireyard import FireyardError
from fireyard.model.errors import Code, UnavailableError


def vms_of(control):
    return {vm: name for name, worker in control.workers.items() for vm in worker.vms}


async def timeline(box):
    return [event.kind async for event in box.events()][::-1]


async def test_a_sandbox_is_paused_suspended_resumed_and_deleted(control):
    box = await control.create()
    assert vms_of(control) == {box.id: "host-1"}

    assert (await box.pause()).state == "paused"
    assert (await box.suspend()).state == "suspended"
    assert vms_of(control) == {}
    assert (await box.resume()).state == "running"
    assert vms_of(control) == {box.id: "host-1"}
    await box.delete()

    assert vms_of(control) == {}
    expected = ["created", "started", "paused", "suspended", "resumed", "deleted"]
    assert await timeline(box) == expected
    assert [host.used_memory_mib async for host in control.client.list_hosts()] == [0, 0]


async def test_a_suspend_that_cannot_be_stored_leaves_the_sandbox_running(control):
    box, host = await control.create(), control.workers["host-1"]
    host.fail_next("store", UnavailableError(Code.STORAGE_FAILED, "The object store is down."))

    with pytest.raises(FireyardError, match="object store is down"):
        await box.suspend()

    assert (await box.refresh()).state == "running"
    assert host.calls[-1] == ("unpause", box.id)


async def test_a_drain_moves_sandboxes_to_the_other_host(control):
    box = await control.create()

    await control.client.fleet.drain("host-1")
    await control.reconcile()

    assert vms_of(control) == {box.id: "host-2"}
    assert (await box.refresh()).host == "host-2"
