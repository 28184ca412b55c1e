"""What each caller is told when a host does not confirm a sandbox's network settings."""

import asyncio

import pytest

from fireyard import UnavailableError
from fireyard.control.controllers import clean_up
from fireyard.model.errors import Code
from harness.waiting import until


async def test_a_change_is_told_that_it_is_stored_and_a_command_is_not(control):
    box = await control.create()
    fault = UnavailableError(Code.GATEWAY_UNREACHABLE, "The change is stored, says an old worker.")
    control.workers["host-1"].fail_next("set_egress", fault, times=2)

    with pytest.raises(UnavailableError) as change:
        await box.update(network={"mode": "internet"})
    command = (await control.http.get(f"/v1/sandboxes/{box.id}/commands")).json()

    cause = "the gateway on host host-1 is not answering"
    assert change.value.detail.startswith(f"The change is stored, but is not yet in force: {cause}")
    assert command["detail"].startswith(
        f"The request did not reach sandbox {box.id}, because {cause}"
    )
    assert change.value.code == command["code"] == "gateway_unreachable"


async def test_a_change_is_not_retried_on_a_host_that_is_silent(control):
    box, host = await control.create(), control.workers["host-1"]
    with host.frozen():
        await control.advance(61)
        await control.reconcile(clean_up.notice_lost_hosts)
        changing = asyncio.create_task(box.update(network={"mode": "internet"}))
        await until(lambda: host.count("probe"))

        await control.advance(5)

        with pytest.raises(UnavailableError, match="host host-1 is not answering"):
            await changing
        assert host.count("set_egress") == 1
