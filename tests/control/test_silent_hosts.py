"""Calls to a host that is frozen, or only slow."""

import asyncio

import pytest
from prometheus_client import REGISTRY

from fireyard import FireyardError
from fireyard.control.controllers import clean_up, evacuation
from harness.waiting import until


async def as_time_passes(control, work):
    """Advance the clock a second at a time until the work ends, and return its result."""
    task = asyncio.ensure_future(work)
    while not task.done():
        await control.clock.advance(1)
    return task.result()


def failed_requests():
    return REGISTRY.get_sample_value("fireyard_api_requests_total", {"outcome": "failed"})


@pytest.mark.parametrize(
    ("method", "path", "call"),
    [("GET", "commands", "call_guest"), ("POST", "pause", "pause"), ("POST", "suspend", "capture")],
)
async def test_a_call_to_a_frozen_host_fails_and_counts_against_the_objective(
    control, method, path, call
):
    box, host, failed_before = await control.create(), control.workers["host-1"], failed_requests()

    with host.frozen():
        asking = asyncio.create_task(control.http.request(method, f"/v1/sandboxes/{box.id}/{path}"))
        await until(lambda: host.count(call))
        await control.advance(15)
        await until(lambda: host.count("probe"))
        await control.advance(14)
        assert not asking.done()

        await control.advance(1)

        reply = await asking
        assert (reply.status_code, reply.json()["code"]) == (503, "host_unreachable")
        assert host.count(call) == 1
    await until(lambda: failed_requests() == failed_before + 1)


async def test_a_call_to_a_host_that_is_marked_lost_fails_sooner(control):
    box, host = await control.create(), control.workers["host-1"]
    with host.frozen():
        await control.advance(61)
        await control.reconcile(clean_up.notice_lost_hosts)
        asking = asyncio.create_task(control.http.get(f"/v1/sandboxes/{box.id}/commands"))
        await until(lambda: host.count("probe"))

        await control.advance(5)

        assert (await asking).json()["code"] == "host_unreachable"


async def test_a_host_that_thaws_finishes_the_operation(control):
    box, host = await control.create(), control.workers["host-1"]
    with host.frozen(), pytest.raises(FireyardError, match="stopped answering"):
        await as_time_passes(control, box.pause())

    await control.reconcile()

    assert (await box.refresh()).state == "paused"


async def test_a_create_passes_over_a_frozen_host(control):
    with control.workers["host-1"].frozen():
        creating = asyncio.create_task(control.create())
        await until(lambda: control.workers["host-1"].count("start"))
        box = await as_time_passes(control, creating)

    assert (await box.refresh()).host == "host-2"


@pytest.mark.parametrize("call", ["capture", "store", "start"])
async def test_a_move_outlasts_every_time_limit_while_its_hosts_answer(start_control, call):
    control = await start_control()
    source, destination = await control.add_worker(), await control.add_worker()
    box, slow = await control.create(), destination if call == "start" else source
    await box.pause()  # A running sandbox would also be copied in advance.
    await control.client.fleet.drain(source.name)

    with slow.blocking(call):
        draining = asyncio.create_task(control.reconcile(evacuation.evacuate_hosts))
        await until(lambda: slow.count(call))
        await as_time_passes(control, until(lambda: slow.count("probe") >= 3))
    await draining

    assert (await box.refresh()).host == destination.name
    assert slow.count(call) == 1


async def test_a_transfer_is_not_held_to_the_limit_on_other_calls(start_control):
    control = await start_control(worker_call_seconds=0.1)
    host = await control.add_worker()
    box = await control.create()

    with host.blocking("store"):
        suspending = asyncio.create_task(box.suspend())
        await until(lambda: host.count("store"))
        await asyncio.sleep(0.4)

    assert (await suspending).state == "suspended"
    assert host.count("store") == 1
