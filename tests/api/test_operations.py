"""Timelines, quarantine, the audit log, usage, and the ids that tie log lines together."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from fireyard import Client, ConflictError, ForbiddenError, NotFoundError, Sandbox
from harness.waiting import eventually


def kinds(events):
    return [event.kind for event in events][::-1]


def log_of(platform, program):
    lines = (platform.data_dir / "logs" / f"{program}.log").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_a_timeline_outlives_its_sandbox_and_is_for_its_owner(platform, api):
    with platform.create() as box:
        box.pause()
        box.checkpoint("first")
        box.update(network={"allow": ["pypi"]})
        box.rollback("first")
        box.suspend()
    platform.client.delete_checkpoint(next(platform.client.list_checkpoints(sandbox=box.id)).id)

    seen = [kind for kind in kinds(platform.client.list_events(box.id)) if kind != "started"]
    assert seen == [
        *("created", "paused", "checkpointed", "network_changed"),
        *("rolled_back", "resumed", "suspended", "deleted"),
    ]
    first = api.get(f"/v1/sandboxes/{box.id}/events", params={"limit": 1}).json()
    rest = api.get(f"/v1/sandboxes/{box.id}/events", params={"cursor": first["next_cursor"]})
    assert [first["items"][0]["kind"], rest.json()["items"][0]["kind"]] == ["deleted", "suspended"]
    assert "deleted" in platform.cli("sandbox", "events", box.id).stdout.splitlines()[-1]
    with pytest.raises(NotFoundError):
        list(platform.new_tenant("nosy").list_events(box.id))


def test_each_kind_of_load_is_measured_in_the_sandbox_that_causes_it(platform, box):
    with platform.create() as busy:
        busy.run("head -c 64M /dev/zero >/dev/shm/filler")
        busy.start("while :; do getent hosts denied.test; head -c 1M /dev/urandom >f; sync; done")
        figures = ("cpu_percent", "memory_mib", "disk_write_bytes_per_second", "denied_per_second")

        def quieter_figures():
            mine, other = busy.metrics(seconds=3), box.metrics(seconds=3)
            names = (*figures, "sent_bytes_per_second", "received_bytes_per_second")
            return [name for name in names if getattr(mine, name) <= getattr(other, name)]

        eventually(lambda: not quieter_figures(), explain=quieter_figures)
        assert platform.client.fleet.top(sort="denied", seconds=5).items[0].name == busy.id


def test_a_quarantined_sandbox_is_kept_whatever_its_owner_tries(platform):
    tenant = platform.new_tenant("suspect")
    box = Sandbox.create(client=tenant, network={"allow": ["pypi"]})
    box.run("echo loot >/dev/shm/note")
    platform.client.set_quota("suspect", max_stored_mib=0)

    held = platform.client.quarantine(box.id, "<b>mining</b>")

    assert (held.state, held.quarantine.reason) == ("paused", "<b>mining</b>")
    evidence = held.quarantine.checkpoint
    assert platform.client.quarantine(box.id, "again").quarantine == held.quarantine
    for attempt in (
        *(box.resume, box.delete, box.fork, box.checkpoint),
        lambda: box.run("true"),
        lambda: box.rollback(evidence),
        lambda: box.update(metadata={"clean": "yes"}),
        lambda: tenant.delete_checkpoint(evidence),
    ):
        with pytest.raises(ConflictError, match="quarantine"):
            attempt()
    with pytest.raises(ForbiddenError, match="operator"):
        tenant.release(box.id)
    hosted = {it.id: it.organisation for it in platform.client.list_hosted(held.host)}
    assert hosted[box.id] == "suspect"

    platform.client.release(box.id)
    assert box.run("cat /dev/shm/note").stdout == "loot\n"
    assert {"quarantined", "released"} <= set(kinds(box.events()))
    box.delete()
    tenant.delete_checkpoint(evidence)


def test_control_finishes_a_quarantine_that_was_only_marked_and_ignores_its_lifetime(platform, box):
    mark = json.dumps({"at": "2026-01-01T00:00:00Z", "reason": "r", "by_operator": False})
    platform.sql(
        f"UPDATE sandboxes SET quarantine = '{mark}', expires_at = now() WHERE id = '{box.id}'"
    )

    evidence = eventually(lambda: box.refresh().quarantine.checkpoint)

    assert box.info.state == "paused"
    box.update(lifetime=None)
    platform.client.release(box.id)
    platform.client.delete_checkpoint(evidence)


def test_the_audit_log_has_what_admins_did_and_none_of_their_secrets(platform):
    tenant = platform.new_tenant("audited")
    user = Client(platform.url, tenant.create_key("app").key)
    with pytest.raises(NotFoundError):
        tenant.revoke_key("nosuchkey")
    user.credentials.create("token", value="hunter2-hunter2", hosts=["api.example.com"])
    list(tenant.list_keys())

    entries = list(tenant.list_audit())

    assert [(it.key_name, it.action, it.outcome) for it in entries] == [
        ("app", "create_credential", "done"),
        ("admin", "revoke_key", "not_found"),
        ("admin", "create_key", "done"),
    ]
    assert (entries[0].body, json.loads(entries[2].body)["name"]) == (None, "app")
    printed = platform.cli("audit", "--key", entries[0].key_id, "--json").stdout
    assert [it["organisation"] for it in json.loads(printed)] == ["audited"]
    assert "create_organisation" in platform.cli("audit").stdout
    with pytest.raises(ForbiddenError):
        list(user.list_audit())


def test_usage_is_size_times_time(platform):
    tenant = platform.new_tenant("metered")
    began = datetime.now(UTC)
    with Sandbox.create(client=tenant) as box:
        was_running = datetime.now(UTC)
        box.run("true")
        least = datetime.now(UTC) - was_running
    most = datetime.now(UTC) - began

    whole = tenant.usage()

    assert least <= timedelta(hours=whole.sandbox_hours) <= most
    assert whole.memory_gib_hours == pytest.approx(whole.sandbox_hours * box.info.memory_mib / 1024)
    assert whole.starts == 1
    printed = platform.cli("org", "usage", "--org", "metered", "--since", "1d", "--json").stdout
    assert json.loads(printed)["sandbox_hours"] == whole.sandbox_hours
    with pytest.raises(NotFoundError):
        tenant.usage("default")


def test_a_requests_id_is_in_its_reply_and_in_the_logs_of_control_and_the_worker(
    platform, api, box
):
    reply = api.post(f"/v1/sandboxes/{box.id}/pause", headers={"X-Request-Id": "from-the-caller"})
    odd = api.get("/v1/identity", headers={"X-Request-Id": 'a "quoted" id'})

    assert reply.headers["x-request-id"] == "from-the-caller"
    assert odd.headers["x-request-id"].isalnum()

    def lines_in(program):
        own = (it for it in log_of(platform, program) if it.get("request_id") == "from-the-caller")
        return [(it["message"], it["sandbox_id"]) for it in own]

    assert eventually(lambda: lines_in("control")) == [("pause_sandbox", box.id)]
    assert eventually(lambda: lines_in("worker-1")) == [("pause", box.id)]
