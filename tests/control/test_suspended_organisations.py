"""`org suspend` and `org resume`."""

import pytest

from fireyard import ForbiddenError, InvalidRequestError, UnavailableError
from fireyard.store.lifecycle import sandboxes
from harness.postgres import an_old_replica


async def egress_of(control, box):
    """Return what the gateway has confirmed for the sandbox."""
    row = await sandboxes.find(control.database, box.id)
    assert not row.is_egress_behind
    settings = await control.services.egress.settings_of(row, row.generation)
    return settings.policy.mode, len(settings.credentials)


async def test_a_suspension_locks_one_tenant_out_and_changes_no_setting(control):
    acme = await control.new_tenant("acme", max_sandboxes=7)
    globex = await control.new_tenant("globex")
    await acme.set_network("acme", ceiling={"mode": "internet", "deny": ["npm"]})
    await acme.credentials.create("token", hosts=["pypi.org"], value="secret")
    box = await control.create(acme, network={"allow": ["pypi"]})
    bystander = await control.create(globex, network={"allow": ["pypi"]})
    port = await box.ports.expose(8000, public=True)
    before = await control.client.get_organisation("acme")

    await control.cli("org", "suspend", "acme", "--reason", "Unpaid bill")

    with pytest.raises(ForbiddenError, match="Unpaid bill"):
        await box.refresh()
    async with control.http_with(acme.key) as http:
        assert (await http.get("/v2/sandboxes")).status_code == 403
    visit = await control.http.get("/", headers=port.headers)
    assert visit.json()["code"] == "organisation_suspended"
    assert "Unpaid" not in visit.text
    assert await egress_of(control, box) == ("none", 0)
    assert await egress_of(control, bystander) == ("allowlist", 0)

    await control.client.incidents.resume_organisation("acme")

    assert await control.client.get_organisation("acme") == before
    assert (await box.refresh()).state == "running"
    assert await egress_of(control, box) == ("allowlist", 1)


async def test_only_an_operator_suspends_and_never_the_operators_organisation(control):
    acme = await control.new_tenant("acme")

    with pytest.raises(ForbiddenError):
        await acme.incidents.suspend_organisation("acme", "test")
    with pytest.raises(InvalidRequestError, match="nobody could resume"):
        await control.client.incidents.suspend_organisation("default", "test")


async def test_a_suspension_waits_until_every_replica_would_enforce_it(control, database_url):
    await control.new_tenant("acme")

    async with an_old_replica(database_url):
        with pytest.raises(UnavailableError, match="older control replica"):
            await control.client.incidents.suspend_organisation("acme", "Abuse")
