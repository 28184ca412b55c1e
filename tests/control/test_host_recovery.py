"""`fleet recover`, with the operator's key alone."""

import json

import pytest

from fireyard import ConflictError, NotFoundError
from fireyard.control.controllers.clean_up import notice_lost_hosts


async def lose(control, host="host-1"):
    control.workers[host].is_frozen = True
    await control.advance(120)
    await control.reconcile(notice_lost_hosts)


async def crash(control, box):
    vms = control.workers[box.info.host].vms
    vms[box.id] = vms[box.id].model_copy(update={"status": "broken", "reason": "A kernel panic."})
    await control.heartbeats()
    await control.settle()


def outcomes(reports):
    return {report.sandbox: (report.outcome, report.state) for report in reports}


async def test_every_tenants_sandboxes_are_recovered_and_the_losses_reported(control):
    acme, globex = await control.new_tenant("acme"), await control.new_tenant("globex")
    saved, other, crashed = [await control.create(it) for it in (acme, globex, globex)]
    unsaved = await control.create(acme)
    for box in (saved, other, crashed):
        await box.checkpoint()
    await crash(control, crashed)
    await control.advance(200)
    await lose(control)
    fleet = control.client.fleet
    assert [alert.name for alert in (await fleet.status()).active_alerts] == ["HostLost"]
    with pytest.raises(ConflictError, match="fleet fence host-1"):
        await fleet.recover("host-1")
    await control.client.fence_host("host-1")

    await fleet.recover("host-1", dry_run=True)
    assert (await saved.refresh()).state == "failed"
    reports = await fleet.recover("host-1")

    assert outcomes(reports) == {
        saved.id: ("recovered", "running"),
        other.id: ("recovered", "running"),
        unsaved.id: ("lost", "failed"),
        crashed.id: ("left", "failed"),
    }
    (report,) = (it for it in reports if it.sandbox == other.id)
    assert (report.organisation, 200 <= report.lost_seconds < 320) == ("globex", True)
    assert (await other.refresh()).host == "host-2"
    again = json.loads(await control.cli("fleet", "recover", "host-1", "--json"))
    assert again == [report.model_dump(mode="json") for report in reports]
    assert (await fleet.status()).active_alerts == []


async def test_a_recovered_sandbox_that_finds_no_room_stays_suspended(control):
    box = await control.create()
    await box.checkpoint()
    await control.client.fleet.cordon("host-2")
    await lose(control)
    await control.client.fence_host("host-1")

    (report,) = await control.client.fleet.recover("host-1")

    assert (report.outcome, report.state) == ("recovered", "suspended")
    assert "no room" in report.detail


async def test_a_disk_that_survived_is_never_traded_for_an_older_save(control):
    box = await control.create()
    await box.checkpoint()
    await crash(control, box)

    assert "--from-disk" in await control.cli("fleet", "recover", "host-1", exit_code=1)
    reports = await control.client.fleet.recover("host-1", from_disk=True)

    assert outcomes(reports) == {box.id: ("booted", "running")}
    assert await control.client.fleet.recover("host-1") == reports


async def test_a_resume_that_fails_is_reported_and_is_tried_again(control):
    acme = await control.new_tenant("acme")
    box = await control.create(acme)
    await box.checkpoint()
    await lose(control)
    await control.client.fence_host("host-1")
    await control.client.set_quota("acme", max_sandboxes=0)

    for _ in range(2):
        assert "quota" in await control.cli("fleet", "recover", "host-1", exit_code=1)
    await control.client.set_quota("acme", max_sandboxes=1)

    assert outcomes(await control.client.fleet.recover("host-1")) == {
        box.id: ("recovered", "running")
    }


async def test_a_fence_by_the_released_version_can_be_recovered(control):
    box = await control.create()
    await box.checkpoint()
    await lose(control)
    await control.client.fence_host("host-1")
    await control.database.value("DELETE FROM host_losses")  # That version records no losses.

    assert outcomes(await control.client.fleet.recover("host-1")) == {
        box.id: ("recovered", "running")
    }


async def test_a_misspelt_host_is_an_error(control):
    with pytest.raises(NotFoundError):
        await control.client.fleet.recover("host-11")
