"""After a restore from a backup, no sandbox is resumed while it may be running elsewhere."""

import pytest

from fireyard import FireyardError
from fireyard.model.hosts import VmReport


@pytest.fixture
async def box(control):
    box = await control.create()
    await box.suspend()
    return box


async def restore_backup(control):
    """As in a backup from an hour ago, the hosts' last heartbeats are older than they know."""
    await control.database.value(
        "UPDATE hosts SET last_heartbeat_at = last_heartbeat_at - interval '1 hour'"
    )
    await control.heartbeats()
    await control.advance(20)


async def test_a_resume_is_refused_until_the_silent_host_says_that_it_has_the_sandbox(control, box):
    silent = control.workers["host-2"]
    silent.vms[box.id] = VmReport(generation=3, status="running")
    with silent.frozen():
        await restore_backup(control)

        with pytest.raises(FireyardError, match="may be running on host host-2"):
            await box.resume()
        newer = await control.create()
        await newer.suspend()
        assert (await newer.resume()).state == "running"

    await control.heartbeats()
    assert (await box.resume()).host == "host-2"
    assert box.id not in control.workers["host-1"].vms


async def test_a_fence_ends_the_wait(control, box):
    with control.workers["host-2"].frozen():
        await restore_backup(control)

        await control.client.fence_host("host-2")

        assert (await box.resume()).host == "host-1"


async def test_a_restore_that_every_host_survives_delays_no_resume(control, box):
    await restore_backup(control)

    assert (await box.resume()).state == "running"


async def test_a_silent_host_delays_no_resume_without_a_restore(control, box):
    with control.workers["host-2"].frozen():
        await control.advance(3600)

        assert (await box.resume()).host == "host-1"
