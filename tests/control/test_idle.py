"""The idle policy and lifetimes."""

import asyncio

import pytest

from fireyard import ConflictError
from fireyard.control.controllers.idle import apply_idle_policies
from fireyard.model.guest_protocol.machine import UsageSample
from harness.rows import copy_sandbox
from harness.waiting import until

HOUR = 3600


async def state_after(control, box, seconds):
    await control.advance(seconds)
    await control.reconcile(apply_idle_policies)
    return await control.database.value("SELECT state FROM sandboxes WHERE id = :id", id=box.id)


async def test_by_default_a_sandbox_is_suspended_after_six_hours_until_it_is_used(control):
    box = await control.create()

    assert await state_after(control, box, 6 * HOUR - 600) == "running"
    await box.update(metadata={"is": "no activity"})
    assert await state_after(control, box, 600) == "suspended"

    assert [command async for command in box.list_commands()] == []
    assert await state_after(control, box, 5 * HOUR) == "running"


@pytest.mark.parametrize(("vcpus", "percent", "state"), [
    (1, 2, "suspended"), (1, 50, "running"), (16, 6, "running"),
])  # fmt: skip
async def test_the_default_suspend_spares_a_guest_that_is_computing(control, vcpus, percent, state):
    box, host = await control.create(vcpus=vcpus), control.workers["host-1"]
    sizes = dict.fromkeys(UsageSample.model_fields, 0)
    samples = [sizes | {"at": 0, "cpu_percent": 100}, sizes | {"at": 990, "cpu_percent": percent}]
    host.guest_results["machine.usage"] = {"now": 1000, "samples": samples}
    await control.advance(6 * HOUR)

    applying = asyncio.create_task(control.reconcile(apply_idle_policies))
    await until(lambda: host.count("call_guest"))
    while not applying.done():
        await control.advance(10)

    assert (await box.refresh()).state == state


async def test_a_shorter_stage_suspends_a_busy_guest_too(control):
    box = await control.create(idle={"suspend_after": HOUR})

    assert await state_after(control, box, HOUR) == "suspended"
    assert control.workers["host-1"].count("call_guest") == 0


async def test_the_stages_follow_each_other(control):
    box = await control.create(
        idle={"pause_after": HOUR, "suspend_after": 2 * HOUR, "delete_after": 72 * HOUR}
    )

    states = [await state_after(control, box, hours * HOUR) for hours in (0.9, 0.1, 1, 69, 1)]

    assert states == ["running", "paused", "suspended", "suspended", "deleted"]


async def test_a_sandbox_that_is_set_not_to_wake_stays_paused(control):
    box = await control.create(idle={"pause_after": 60, "wake": False})
    assert await state_after(control, box, 60) == "paused"

    with pytest.raises(ConflictError, match="set not to wake"):
        await anext(box.list_commands())


async def test_an_outage_counts_neither_as_idle_time_nor_at_once_against_a_lifetime(control):
    box = await control.create(idle={"pause_after": 600}, lifetime=HOUR)
    await control.reconcile(apply_idle_policies)

    await control.clock.advance(2 * HOUR)  # Nothing runs meanwhile.
    await control.heartbeats()
    await control.reconcile(apply_idle_policies)

    states = [await state_after(control, box, seconds) for seconds in (0, 600, HOUR)]
    assert states == ["running", "paused", "deleted"]


async def test_one_pass_ends_a_backlog_of_lifetimes_and_takes_tenants_in_turn(start_control):
    control = await start_control()
    host = await control.add_worker(memory_mib=2**20, max_sandboxes=1000)
    first = await control.create(lifetime=60)
    await copy_sandbox(control, first.id, 249)
    quiet = await control.create(await control.new_tenant("quiet"), lifetime=60)

    await state_after(control, quiet, 61)

    assert host.vms == {}
    order = await control.database.value(
        "SELECT array_agg(id ORDER BY at) FROM ("
        "SELECT sandbox_id AS id, at FROM sandbox_events WHERE kind = 'deleted') AS deleted"
    )
    assert order.index(quiet.id) < 100


async def test_sandboxes_that_are_overdue_but_protected_hold_up_no_other(start_control):
    control = await start_control()
    await control.add_worker(memory_mib=2**20, max_sandboxes=2000)
    first = await control.create(lifetime=60)
    *_, last = await copy_sandbox(control, first.id, 1100)
    quarantine = """UPDATE sandboxes
        SET quarantine = jsonb_build_object('at', now(), 'reason', '', 'by_operator', true)
        WHERE id <> :id"""
    await control.database.value(quarantine, id=last)

    assert await state_after(control, first, 61) == "running"

    deleted = "SELECT array_agg(id) FROM sandboxes WHERE state = 'deleted'"
    assert await control.database.value(deleted) == [last]


@pytest.mark.parametrize("change", ["pause", "suspend"])
async def test_a_signal_that_may_not_wake_leaves_a_sandbox_asleep(control, change):
    box = await control.create()
    asleep = (await getattr(box, change)()).state

    with pytest.raises(ConflictError, match="not running"):
        await box.command("a" * 20).kill("SIGHUP", wake=False)

    assert (await box.refresh()).state == asleep
