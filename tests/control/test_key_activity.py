"""Tracing a leaked API key, and undoing what it did. The owner's own work is the decoy."""

import asyncio
import json
from datetime import timedelta
from types import SimpleNamespace

import pytest

from fireyard import (
    AsyncClient,
    AsyncSandbox,
    AuthenticationError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
)
from fireyard.control.http.e2b.common import tokens
from fireyard.control.workers.client import Workers
from fireyard.model.e2b import TRAFFIC_TOKEN_HEADER

NARROW, WIDE = {"allow": ["pypi"]}, {"mode": "internet"}


@pytest.fixture
async def leak(control):
    """Tenant `acme`, whose admin key `ci` did honest work and then leaked at `since`."""
    owner = await control.new_tenant("acme")
    key = await owner.create_key("ci", role="admin")
    thief = AsyncClient(control.url, key.key, retry_seconds=0)
    box = await control.create(thief, network=NARROW)
    await control.advance(7200)
    since = control.clock.now()
    stolen = await AsyncSandbox.connect(box.id, client=thief)
    box = await AsyncSandbox.connect(box.id, client=owner)
    return SimpleNamespace(owner=owner, key=key, thief=thief, box=box, stolen=stolen, since=since)


async def effects_of(control, leak):
    found = control.client.incidents.key_effects(leak.key.id, since=leak.since)
    return {(effect.kind, effect.subject) async for effect in found}


async def undo(control, leak):
    undone = await control.client.incidents.undo_key(leak.key.id, since=leak.since)
    return {(effect.kind, effect.outcome) for effect in undone}


async def test_all_that_a_key_and_its_descendants_did_is_found_and_undone(control, leak):
    await leak.box.ports.expose(80, public=True)
    honest_key = await leak.owner.create_key("honest")
    await leak.stolen.update(network=WIDE, credentials=[])
    await leak.stolen.ports.expose(8000, public=True)
    backdoor = await leak.thief.create_key("backdoor", role="admin")
    second = AsyncClient(control.url, backdoor.key, retry_seconds=0)
    rogue = await control.create(second)
    (child,) = await leak.stolen.fork()
    credential = await second.credentials.create("mine", hosts=["evil.test"], value="secret")
    await second.set_network("acme", default=WIDE)
    honest_box = await control.create(leak.owner, network=NARROW)

    assert await effects_of(control, leak) == {
        *(("network", leak.box.id), ("credentials", leak.box.id), ("port", leak.box.id)),
        *(("key", backdoor.id), ("credential", credential.id), ("network_default", "acme")),
        *(("sandbox", rogue.id), ("sandbox", child.id)),
    }
    assert {outcome for _, outcome in await undo(control, leak)} == {"undone"}

    await control.reconcile()
    for client in (leak.thief, second):
        with pytest.raises(AuthenticationError):
            await client.identity()
    box = await leak.box.refresh()
    assert (box.network.allow, box.credentials, box.quarantine) == (["pypi"], None, None)
    assert [port.port async for port in leak.box.ports.list()] == [80]
    assert [it async for it in leak.owner.credentials.list()] == []
    assert (await leak.owner.get_organisation("acme")).network_default is None
    active = {key.name async for key in leak.owner.list_keys() if not key.revoked_at}
    assert active == {"admin", honest_key.name}
    held = {it.id: it.state async for it in leak.owner.list_sandboxes() if it.quarantine}
    assert held == {rogue.id: "paused", child.id: "paused"}
    assert (await honest_box.refresh()).state == "running"
    assert await effects_of(control, leak) == await undo(control, leak) == set()


async def test_requests_are_counted_even_for_reads_deleted_sandboxes_and_e2b(control, leak):
    await leak.box.refresh()
    gone = await control.create(leak.thief)
    await gone.delete()
    async with control.http_with(leak.key.key) as http:
        for _ in range(2):
            await http.get(f"/sandboxes/{leak.box.id}")
        await http.get("/v1/sandboxes/nosuchsandbox")

    found = control.client.incidents.key_requests(leak.key.id, since=leak.since)

    assert {(it.action, it.sandbox, it.requests, it.failures) async for it in found} == {
        ("create_sandbox", gone.id, 1, 0),
        ("delete_sandbox", gone.id, 1, 0),
        ("show_sandbox", leak.box.id, 3, 0),
        ("show_sandbox", None, 1, 1),
    }


async def test_a_port_token_that_the_key_read_is_replaced(control, leak):
    port = await leak.box.ports.expose(8000)
    assert [it.token async for it in leak.stolen.ports.list()] == [port.token]
    later = await leak.box.ports.expose(9000)

    assert await undo(control, leak) == {("port_token", "undone")}

    after = [it.token async for it in leak.box.ports.list()]
    assert (after[0] != port.token, after[1]) == (True, later.token)
    assert await effects_of(control, leak) == set()


async def test_a_policy_that_the_owner_has_since_changed_is_reported_and_left(control, leak):
    await leak.stolen.update(network=WIDE)
    await leak.box.update(network=WIDE | {"deny": ["npm"]})

    assert await undo(control, leak) == {("network", "left")}
    assert (await leak.box.refresh()).network.deny == ["npm"]


async def test_undoing_keeps_what_the_owner_set_between_two_changes(control, leak):
    await leak.stolen.update(network=WIDE)
    await leak.box.update(network={"mode": "none"})
    await leak.stolen.update(network=WIDE)

    assert await undo(control, leak) == {("network", "undone")}
    assert (await leak.box.refresh()).network.mode == "none"


@pytest.mark.parametrize("lifetime", [None, 86_400])
async def test_a_deletion_that_the_key_scheduled_is_called_off(control, leak, lifetime):
    before = await leak.box.update(lifetime=lifetime)
    await leak.stolen.update(
        lifetime=3600, idle={"delete_after": 3600}, checkpoint_every=None, env={"A": "s3cret"}
    )

    printed = await control.cli("key", "activity", leak.key.id, "--since", "1h", "--json")
    undone = {(kind, "undone") for kind in ("expires_at", "idle", "checkpoint_every")}
    assert await undo(control, leak) == undone | {("env", "left")}

    await control.advance(7200)
    await control.reconcile()
    after = await leak.box.refresh()
    assert (after.idle, after.checkpoint_every) == (before.idle, before.checkpoint_every)
    assert (after.state != "deleted", bool(after.expires_at)) == (True, bool(lifetime))
    await leak.box.update(env={})
    assert await effects_of(control, leak) == set()
    recorded = await control.database.value("SELECT jsonb_agg(previous)::text FROM policy_changes")
    assert "s3cret" not in printed + recorded


async def test_a_released_sandbox_does_not_get_the_attackers_policy_back(control, leak):
    owners = await control.create(leak.thief, network=NARROW)
    for box in (owners, leak.stolen):
        await box.update(network=WIDE)
    await control.client.quarantine(leak.box.id, "Suspicious")

    assert await undo(control, leak) == {("network", "undone"), ("sandbox", "undone")}

    await control.reconcile()
    for box in (owners, leak.box):
        assert (await control.client.release(box.id)).network.allow == ["pypi"]


async def test_sandboxes_that_inherited_the_keys_default_policy_are_reported(control, leak):
    await control.create(leak.owner, network=WIDE)
    await leak.thief.set_network("acme", default=WIDE)
    heir = await control.create(leak.owner)

    await control.cli("key", "revoke", leak.key.id, "--undo", "--since", "1h", exit_code=1)

    await control.create(leak.owner, network=WIDE)
    assert await effects_of(control, leak) == {("inherited_network", heir.id)}


async def test_a_template_name_that_the_key_moved_is_reported(control, leak):
    await leak.owner.templates.tag("base", "honest")
    await leak.thief.templates.tag("base", "agent")

    assert await effects_of(control, leak) == {("template", "agent")}


async def test_a_period_that_is_not_on_record_is_not_reported_as_clean(control, leak):
    await control.database.value("UPDATE schema_migrations SET applied_at = now()")
    since = (leak.since - timedelta(hours=1)).isoformat()

    await control.cli("key", "activity", leak.key.id, "--since", since, exit_code=1)
    new_key = await leak.owner.create_key("new")
    await control.cli("key", "activity", new_key.id, "--since", since)


async def test_a_policy_change_through_e2b_is_undone(control, leak):
    async with control.http_with(leak.key.key) as http:
        changed = await http.put(f"/sandboxes/{leak.box.id}/network", json={"allowOut": ["a.test"]})
    assert changed.status_code == 204

    assert await undo(control, leak) == {("network", "undone")}
    assert (await leak.box.refresh()).network.allow == ["pypi"]


async def test_the_responder_keeps_a_key_that_was_made_with_the_leaked_key(control, leak):
    stopgap = await leak.thief.create_key("stopgap", role="admin")
    responder = AsyncClient(control.url, stopgap.key)
    with pytest.raises(InvalidRequestError, match="cannot undo itself"):
        await leak.thief.incidents.undo_key(leak.key.id, since=leak.since)

    assert await responder.incidents.undo_key(leak.key.id, since=leak.since) == []
    assert (await responder.identity()).id == stopgap.id


async def test_activity_is_paged_and_is_hidden_from_other_tenants(control, leak):
    boxes = {(await control.create(leak.thief)).id for _ in range(3)}
    since, other = leak.since.isoformat(), await control.new_tenant("globex")

    for route, field in (("effects", "subject"), ("requests", "sandbox")):
        seen, query = [], {"since": since, "limit": 1}
        while query.get("cursor", True):
            page = (await control.http.get(f"/v1/keys/{leak.key.id}/{route}", params=query)).json()
            seen += [item[field] for item in page["items"]]
            query["cursor"] = page["next_cursor"]
        assert sorted(set(seen) - {leak.box.id}) == sorted(boxes)
        assert len(seen) == len(set(seen))
    with pytest.raises(NotFoundError):
        await other.incidents.undo_key(leak.key.id, since=leak.since)
    user = AsyncClient(control.url, (await leak.owner.create_key("user")).key)
    with pytest.raises(ForbiddenError):
        await user.incidents.find_key(leak.key.key)
    with pytest.raises(InvalidRequestError, match="in the future"):
        await control.client.incidents.undo_key(leak.key.id, since=leak.since + timedelta(hours=1))


async def test_the_cli_finds_a_key_by_its_value_and_undoes_only_with_a_time(control, leak):
    await leak.stolen.ports.expose(8000, public=True)
    since = ("--since", leak.since.isoformat())

    printed = await control.cli("key", "activity", leak.key.key, *since)
    await control.cli("key", "revoke", leak.key.id, "--undo", exit_code=2)
    undone = await control.cli("key", "revoke", leak.key.id, "--undo", *since, "--json")

    assert "Port 8000 is public." in printed
    assert "expose_port" in printed
    assert [(it["port"], it["outcome"]) for it in json.loads(undone)] == [(8000, "undone")]


@pytest.mark.parametrize("cause", ["revoked", "suspended"])
async def test_a_running_build_ends_when_its_key_stops_working(control, leak, monkeypatch, cause):
    is_running = asyncio.Event()

    async def run_for_ever(*_):
        is_running.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(Workers, "run_job", run_for_ever)
    build = await leak.thief.templates.start_build("agent", image="registry.test/image")
    await is_running.wait()

    if cause == "revoked":
        await undo(control, leak)
    else:
        await control.client.incidents.suspend_organisation("acme", "Abuse")
    await control.settle()

    await control.client.incidents.resume_organisation("acme")
    ended = await leak.owner.templates.get_build(build.id)
    assert (ended.status, cause in ended.error) == ("failed", True)


async def test_a_visit_with_an_e2b_traffic_token_is_counted(control, leak):
    token = tokens.issue(control.services, "traffic", leak.box.id, leak.key.id)
    headers = {"E2b-Sandbox-Id": leak.box.id, "E2b-Sandbox-Port": "49999"}

    await control.http.get("/", headers=headers | {TRAFFIC_TOKEN_HEADER: token})

    found = control.client.incidents.key_requests(leak.key.id, since=leak.since)
    assert ("reach_port", leak.box.id) in {(it.action, it.sandbox) async for it in found}
