"""Moving sandboxes off a host, when that does not go smoothly."""

import asyncio

from fireyard.control.controllers.evacuation import evacuate_hosts
from fireyard.model.errors import Code, ConflictError
from harness.waiting import until


async def problem_of(control, host):
    return (await control.client.fleet.host(host)).problem


async def test_with_no_room_a_drain_waits_and_says_why(control):
    box = await control.create()
    await control.client.fleet.cordon("host-2")
    await control.client.fleet.drain("host-1")

    await control.reconcile(evacuate_hosts)

    assert "has room for 1" in await problem_of(control, "host-1")
    assert ((await box.refresh()).state, box.info.host) == ("running", "host-1")
    await control.client.fleet.uncordon("host-2")
    await control.reconcile(evacuate_hosts, evacuate_hosts)
    assert (await box.refresh()).host == "host-2"
    assert (await control.client.fleet.host("host-1")).status == "cordoned"


async def test_the_source_is_kept_if_the_copy_does_not_start_and_the_move_is_retried(control):
    box = await control.create()
    control.workers["host-2"].fail_next("start", ConflictError(Code.SANDBOX_FAILED, "It crashed."))
    await control.client.fleet.drain("host-1")

    await control.reconcile(evacuate_hosts, evacuate_hosts)

    assert "failed to move" in await problem_of(control, "host-1")
    assert ((await box.refresh()).state, box.info.host) == ("running", "host-1")
    assert control.workers["host-1"].calls[-1] == ("unpause", box.id)
    await control.advance(61)
    await control.reconcile(evacuate_hosts)
    assert (await box.refresh()).host == "host-2"


async def test_a_sandbox_that_is_deleted_while_it_moves_leaves_no_vm(control):
    box, destination = await control.create(), control.workers["host-2"]
    await control.client.fleet.drain("host-1")
    with destination.blocking("start"):
        draining = asyncio.create_task(control.reconcile(evacuate_hosts))
        await until(lambda: destination.count("start"))

        await box.delete()

    await draining
    await control.heartbeats()
    assert [worker.vms for worker in control.workers.values()] == [{}, {}]
    assert [host.used_sandboxes async for host in control.client.list_hosts()] == [0, 0]


async def test_a_move_is_shown_while_it_lasts_and_the_drain_is_recorded(control):
    box, destination, fleet = (
        await control.create(),
        control.workers["host-2"],
        control.client.fleet,
    )
    await fleet.drain("host-1")
    with destination.blocking("start"):
        draining = asyncio.create_task(control.reconcile(evacuate_hosts, evacuate_hosts))
        await until(lambda: destination.count("start"))

        (move,) = (await fleet.status()).moves
        assert (move.sandbox, move.from_host, move.to_host) == (box.id, "host-1", "host-2")
        assert (await box.refresh()).moving_to == "host-2"

    await draining
    status = await fleet.status()
    assert (status.moves, (await box.refresh()).moving_to) == ([], None)
    assert [event.detail for event in status.events] == [
        *("The drain of host-1 has finished.", "An operator set host-1 to draining.")
    ]
