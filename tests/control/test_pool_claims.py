"""A create takes a pooled VM only once its host has confirmed that the VM is alive."""

import asyncio

import pytest

from fireyard.model.errors import Code, UnavailableError


@pytest.fixture(autouse=True)
async def pool(control):
    await control.client.pools.set("default", min_size=2, max_size=2)
    await control.reconcile()
    assert len(control.workers["host-1"].vms) == 2


async def assert_usable(box, host):
    assert box.info.host == host
    assert [command async for command in box.list_commands()] == []


async def test_a_dead_hosts_pooled_vms_are_passed_over(control):
    dead = control.workers["host-1"]
    for call in ("claim", "set_egress", "start", "remove", "call_guest"):
        dead.fail_next(call, UnavailableError(Code.HOST_UNREACHABLE, "Connection refused."), 1000)

    await assert_usable(await control.create(), "host-2")

    assert (dead.count("claim"), dead.count("start")) == (1, 2)
    assert [box.host async for box in control.client.list_sandboxes()] == ["host-2"]


async def test_a_frozen_hosts_pooled_vms_are_passed_over(control):
    with control.workers["host-1"].frozen():
        creating = asyncio.create_task(control.create())
        while not creating.done():
            await control.advance(1)

    await assert_usable(creating.result(), "host-2")


async def test_a_dead_vm_is_passed_over_for_the_next_in_the_pool(control):
    oldest = await control.database.value("SELECT id FROM pooled_vms ORDER BY created_at LIMIT 1")
    del control.workers["host-1"].vms[oldest]

    box = await control.create()

    assert box.info.source == "pool"
    await assert_usable(box, "host-1")
