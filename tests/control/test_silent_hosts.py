"""Calls to a host that is frozen, or only slow."""

import asyncio

import pytest
from prometheus_client import REGISTRY

from fireyard import FireyardError
from harness.waiting import until

OUTAGE_SECONDS = 0.6


@pytest.fixture
async def control(start_control):
    control = await start_control(worker_outage_seconds=OUTAGE_SECONDS)
    await control.add_worker()
    await control.add_worker()
    return control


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
        reply = await control.http.request(method, f"/v1/sandboxes/{box.id}/{path}")

        assert (reply.status_code, reply.json()["code"]) == (503, "host_unreachable")
        assert host.count(call) == 1
    await until(lambda: failed_requests() == failed_before + 1)


async def test_a_host_that_thaws_is_used_again_and_finishes_the_operation(control):
    box, host = await control.create(), control.workers["host-1"]
    with host.frozen(), pytest.raises(FireyardError, match="stopped answering"):
        await box.pause()

    await control.advance(5)
    await control.reconcile()

    assert (await box.refresh()).state == "paused"


async def test_a_create_passes_over_a_frozen_host(control):
    with control.workers["host-1"].frozen():
        box = await control.create()

    assert (await box.refresh()).host == "host-2"


@pytest.mark.parametrize("call", ["capture", "store", "start"])
async def test_a_move_outlasts_every_time_limit_while_its_hosts_answer(start_control, call):
    control = await start_control(worker_outage_seconds=OUTAGE_SECONDS, worker_call_seconds=0.5)
    source, destination = await control.add_worker(), await control.add_worker()
    box, slow = await control.create(), destination if call == "start" else source
    await control.client.fleet.drain(source.name)

    with slow.blocking(call):
        draining = asyncio.create_task(control.reconcile())
        await until(lambda: slow.count("probe") >= 3)
    await draining

    assert (await box.refresh()).host == destination.name
    assert slow.count(call) == 1
