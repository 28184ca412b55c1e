"""Keeping warm pools filled, and who may take from them."""

import pytest

from fireyard import ForbiddenError, NotFoundError, RateLimitError
from fireyard.control.controllers.pools import reconcile_pools
from harness.http import assert_problem


def all_vms(control):
    return {vm for worker in control.workers.values() for vm in worker.vms}


async def filled(control, count, **spec):
    """Returns the ids of the pool's VMs."""
    await control.client.pools.set("warm", min_size=count, max_size=count, **spec)
    await control.reconcile(reconcile_pools)
    assert (await control.client.pools.get("warm")).ready == count
    return all_vms(control)


async def test_a_repeated_or_refused_create_costs_the_pool_nothing(control):
    waiting = await filled(control, 2)
    tenant = await control.new_tenant("frugal", max_sandboxes=0)
    with pytest.raises(RateLimitError):
        await control.create(tenant)
    with pytest.raises(ForbiddenError):
        await tenant.pools.set("mine")

    replies = [
        await control.http.post("/v1/sandboxes", headers={"Idempotency-Key": "k"}) for _ in "ab"
    ]

    (taken,) = {reply.json()["id"] for reply in replies}
    assert taken in waiting
    assert (await control.client.pools.get("warm")).ready == 1


async def test_a_pool_follows_its_templates_name_to_a_new_release(control):
    before = await filled(control, 1)
    await control.database.value(
        """WITH added AS (
            INSERT INTO template_releases
            SELECT 'next', release || '{"user": "root"}' FROM template_releases
        ) UPDATE template_tags SET release_id = 'next'"""
    )

    await control.reconcile(reconcile_pools)

    box = await control.create()
    assert (box.info.source, box.info.release_id) == ("pool", "next")
    assert all_vms(control).isdisjoint(before)


async def test_a_vm_that_has_had_an_owner_is_never_given_out_again_after_a_restore(control):
    await filled(control, 1)
    await control.database.value("CREATE TABLE backup AS SELECT * FROM pooled_vms")
    box = await control.create()
    await control.settle()
    for statement in ("DELETE FROM sandboxes", "INSERT INTO pooled_vms SELECT * FROM backup"):
        await control.database.value(statement)

    await control.heartbeats()

    assert (await control.client.fleet.host(box.info.host)).unknown_vms == [box.id]
    assert box.id in all_vms(control)
    assert (await control.create()).id != box.id


async def test_a_create_that_finds_its_checkpoints_vm_dead_restores_another(control):
    async with await control.create() as box:
        await box.checkpoint("prepared")
    (dead,) = await filled(control, 1, checkpoint="prepared")
    del control.workers["host-1"].vms[dead]

    clone = await control.create(checkpoint="prepared")

    assert clone.info.source == "snapshot"
    assert [info.id async for info in control.client.list_sandboxes()] == [clone.id]


WRONG_POOLS = [
    ({"min_size": 5, "max_size": 2}, 400, "above the maximum"),
    ({"max_size": 10_001}, 400, "max_size"),
    ({"template": "absent"}, 404, "no template"),
    ({"checkpoint": "absent"}, 404, "no checkpoint"),
    ({"checkpoint": "any", "vcpus": 2}, 400, "keeps its own"),
    ({"schedules": [{"start": "8am", "end": "09:00", "min_size": 1}]}, 400, "start"),
    (
        {"schedules": [{"start": "08:00", "end": "09:00", "min_size": 1, "time_zone": "../x"}]},
        400,
        "zone",
    ),
]


async def test_a_wrong_pool_is_refused_with_its_cause(control):
    for spec, status, cause in WRONG_POOLS:
        reply = await control.http.put("/v1/pools/wrong", json=spec)

        assert cause in assert_problem(reply, status, reply.json()["code"])["detail"]
    with pytest.raises(NotFoundError):
        await control.client.pools.get("wrong")
