"""Hosts that join after a failed roll was cancelled."""

import pytest

from fireyard.control.cloud.provider import GroupSettings
from fireyard.control.controllers.fleet import reconcile_fleet
from fireyard.model.errors import Code, FireyardError
from fireyard.model.fleet import Stranded
from fireyard.model.local_hosts import LocalHost
from fireyard.store.fleet import rolls
from harness.control import ScriptedWorker


@pytest.fixture
async def fleet(start_control, tmp_path):
    """Control with a group of one host, and a function that launches another."""
    folder = tmp_path / "hosts"
    folder.mkdir()
    group = GroupSettings(
        name="local", scaling_group=str(folder), min_size=1, max_size=2, host_mib=8192
    )
    control = await start_control(local_group=group)

    async def launch():
        host = LocalHost.new(len(control.workers) + 1)
        host.file_in(folder).write_text(host.model_dump_json())
        name = f"worker-{host.number}"
        return await control.add_worker(kind=lambda _, *rest: ScriptedWorker(name, *rest))

    await launch()
    await control.client.fleet.roll()
    await control.client.fleet.pause_roll()
    await control.reconcile(reconcile_fleet)
    return control, launch


async def test_a_host_with_the_rejected_image_is_tried_and_kept_out_of_service(fleet):
    control, launch = fleet
    await rolls.fail(control.database, "A new host failed its trial.", Stranded())
    await control.client.fleet.cancel_roll()

    worker = await launch()
    assert (await control.client.fleet.host(worker.name)).status == "on_trial"
    worker.fail_next("start", FireyardError(Code.GUEST_ERROR, "The kernel panicked."))
    await control.reconcile(reconcile_fleet, reconcile_fleet)

    host = await control.client.fleet.host(worker.name)
    assert (host.status, worker.count("start")) == ("cordoned", 1)
    assert "The kernel panicked." in host.problem
    assert (await control.create()).info.host == "worker-1"
    assert (await control.client.fleet.uncordon(worker.name)).status == "in_service"


async def test_a_host_needs_no_trial_after_a_roll_that_was_cancelled_without_failing(fleet):
    control, launch = fleet
    await control.client.fleet.cancel_roll()

    worker = await launch()

    assert (await control.client.fleet.host(worker.name)).status == "in_service"
