"""The command log and the life of steps. tests/api/test_history.py checks what steps contain."""

import asyncio

import pytest

from fireyard import (
    AsyncClient,
    AsyncSandbox,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    UnavailableError,
)
from fireyard.control.controllers import clean_up, evacuation, storage
from fireyard.control.controllers.history import save_remaining_steps, trim_histories
from fireyard.control.sandboxes import thinning
from fireyard.model import limits
from fireyard.model.errors import Code
from fireyard.model.ids import new_api_key
from harness.scripted_agent import CommandWorker
from harness.waiting import until

OUTAGE = UnavailableError(Code.STORAGE_FAILED, "The bucket is down.")


@pytest.fixture
async def control(start_control):
    control = await start_control()
    for _ in range(2):
        await control.add_worker(kind=CommandWorker)
    return control


@pytest.fixture
async def box(control):
    box = await control.create(history=True)
    await control.settle()
    return box


@pytest.fixture
def worker(control, box):
    return control.workers[box.info.host]


async def log_of(box):
    return [(it.command, it.exit_code, it.reason) async for it in box.command_log()]


async def steps_of(box):
    return [step async for step in box.history.list()]


async def statuses(box):
    return [step.status for step in await steps_of(box)]


async def run_steps(control, box, count):
    for _ in range(count):
        await box.run("exit 0")
    await control.settle()


async def test_the_log_survives_a_rollback_a_suspend_and_a_delete_until_the_retention(control):
    box = await control.create()
    await box.checkpoint("start")
    await box.run("exit 3", user="root", cwd="/tmp")
    await box.rollback("start")
    await box.start("wait")
    await box.suspend()
    assert await log_of(box) == [("exit 3", 3, "exited"), ("wait", None, None)]
    assert (await box.refresh()).state == "suspended"
    await box.delete()

    first, second = [entry async for entry in box.command_log()]
    assert (first.user, first.cwd, second.cwd, second.reason) == ("root", "/tmp", "~", "lost")
    assert first.key_id == (await control.client.identity()).id
    assert first.started_at <= first.ended_at <= second.started_at

    await control.advance(control.settings.deleted_retention_seconds + 1)
    await control.reconcile(clean_up.expire_old_sandboxes)
    assert await control.database.value("SELECT count(*) FROM command_log") == 0


async def test_the_log_has_no_value_of_a_variable_and_no_api_key(control):
    box, key = await control.create(env={"OUTER": "outer-secret"}), new_api_key()
    cut = "x" * (limits.LOGGED_COMMAND_BYTES - 12)

    await box.run(f"exit 0 outer-secret inner-secret {key}", env={"INNER": "inner-secret"})
    await box.run(f"exit 0 {cut}outer-secret")

    first, second = [entry async for entry in box.command_log()]
    assert first.command == "exit 0 [$OUTER] [$INNER] e2b_[removed]"
    assert first.env_names == ["INNER"]
    assert second.command.endswith("x[$OUT")
    stored = await control.database.value("SELECT string_agg(it::text, '') FROM command_log it")
    assert "secret" not in stored


async def test_a_retried_command_is_logged_once_and_a_refused_command_makes_no_step(control, box):
    path, once = f"/v1/sandboxes/{box.id}/commands", {"Idempotency-Key": "once"}
    for _ in range(2):
        await control.http.post(path, json={"command": "exit 1"}, headers=once)
    with pytest.raises(InvalidRequestError):
        await box.run(["missing"])

    assert await log_of(box) == [("exit 1", 1, "exited"), ("missing", None, "not_started")]
    assert [step.command for step in await steps_of(box)] == [None, "exit 1"]


async def test_only_the_sandboxs_project_reads_its_past(control):
    tenant = await control.new_tenant("acme")
    box = await control.create(tenant, history=True)
    await tenant.create_project("other")
    keys = {
        403: (await tenant.create_key("boss", role="admin", project="other")).key,
        404: (await tenant.create_key("peer", project="other")).key,
    }

    for route in ("command-log", "history", "diff"):
        assert (await control.http.get(f"/v1/sandboxes/{box.id}/{route}")).status_code == 404
        for status, key in keys.items():
            async with control.http_with(key) as http:
                assert (await http.get(f"/v1/sandboxes/{box.id}/{route}")).status_code == status
    as_boss = await AsyncSandbox.connect(box.id, client=AsyncClient(control.url, keys[403]))
    with pytest.raises(ForbiddenError, match="Only a key of project default"):
        await as_boss.history.delete()


async def test_each_organisation_keeps_its_newest_entries(control, box, monkeypatch):
    monkeypatch.setattr(limits, "LOGGED_COMMANDS", 2)
    monkeypatch.setattr(limits, "LOGGED_STEPS", 3)
    quiet = await control.create(await control.new_tenant("quiet"))
    await quiet.run("exit 9")
    for code in range(4):
        await box.run(f"exit {code}")
    await control.settle()

    await control.reconcile(trim_histories)

    assert [code for _, code, _ in await log_of(box)] == [2, 3]
    assert [step.step for step in await steps_of(box)] == [2, 3, 4]
    assert len(await log_of(quiet)) == 1


async def test_the_reply_waits_for_nothing_and_the_next_request_only_for_the_capture(
    control, box, worker
):
    with worker.blocking("store"):
        with worker.blocking("capture"):
            await box.run("exit 1")
            following = asyncio.create_task(box.run("exit 2"))
            await until(lambda: worker.count("capture") == 2)
            await asyncio.wait([following], timeout=0.2)
            assert len(worker.commands[box.id]) == 1
        await following
        assert await statuses(box) == ["stored", "uploading", "uploading"]
    await control.settle()

    steps = await steps_of(box)
    assert [(it.step, it.previous, it.exit_code, it.output, it.is_stored) for it in steps] == [
        (0, None, None, None, True),
        (1, 0, 1, "output of exit 1", True),
        (2, 1, 2, "output of exit 2", True),
    ]


async def test_a_command_does_not_wait_for_the_upload_of_a_checkpoint(control, box, worker):
    with worker.blocking("store"):
        saving = asyncio.create_task(box.checkpoint())
        await until(lambda: worker.count("store") == 2)
        await box.run("exit 0")
        await box.run("exit 0")
    await saving
    await control.settle()

    assert await statuses(box) == ["stored"] * 3


async def test_overlapping_commands_are_named(control, box, worker):
    await box.run("exit 0")
    server = await box.start("wait")
    beside = await box.run("exit 1")
    await steps_of(box)
    await worker.end_unread(box.id, server.id, 7)
    await box.run("exit 2")

    assert [(step.exit_code, step.overlaps_with) for step in await steps_of(box)][1:] == [
        (0, []),
        (1, [server.id]),
        (7, [beside.id]),
        (2, []),
    ]


async def test_a_rollback_keeps_the_abandoned_steps_and_can_return_to_them(control, box):
    async def shape():
        return [(step.previous, step.is_abandoned) for step in await steps_of(box)]

    await run_steps(control, box, 3)
    await box.rollback(step=1)
    await box.checkpoint("after-1")
    await run_steps(control, box, 1)
    assert await shape() == [(None, False), (0, False), (1, True), (2, True), (1, False)]

    await box.rollback(step=3)
    assert [abandoned for _, abandoned in await shape()] == [False, False, False, False, True]
    await box.rollback("after-1")
    assert [abandoned for _, abandoned in await shape()] == [False, False, True, True, True]


async def test_a_command_that_a_rollback_removed_is_lost(control, box, worker):
    await box.start("wait")
    await box.rollback(step=0)
    worker.commands[box.id].clear()

    assert await log_of(box) == [("wait", None, "lost")]


async def test_the_last_step_survives_an_immediate_delete_and_forks_with_its_settings(control):
    box = await control.create(history=True, env={"A": "then"}, lifetime=100)
    await box.run("exit 1")
    await box.delete()
    await control.advance(1000)
    await control.reconcile()

    (fork,) = await box.fork(step=1, history=False, network={"allow": ["example.test"]})
    await control.reconcile()

    info = await fork.refresh()
    assert (info.state, info.parent, info.history) == ("running", box.id, False)
    assert info.network.allow == ["example.test"]
    assert (await control.services.executor.get(fork.id)).env == {"A": "then"}
    assert 99 < (info.expires_at - info.created_at).total_seconds() < 101
    with pytest.raises(NotFoundError, match="was deleted"):
        await box.fork()


async def test_a_fork_has_its_own_history_and_obeys_the_maximum_policy(control, box):
    (fork,) = await box.fork(step=0)
    await fork.run("exit 5")
    await control.client.set_network("default", ceiling={"allow": ["example.test"]})

    assert [step.exit_code for step in await steps_of(fork)] == [None, 5]
    with pytest.raises(ForbiddenError):
        await box.fork(step=0, network={"mode": "internet"})


async def test_a_step_that_a_suspend_overtakes_uses_the_suspends_snapshot(
    control, box, worker, monkeypatch
):
    monkeypatch.setattr(control.services.history, "save_soon", lambda _: None)  # As in a crash.
    await box.run("exit 0")
    await box.suspend()

    await control.reconcile(save_remaining_steps)

    assert await statuses(box) == ["stored", "stored"]
    assert worker.count("capture") == 2


async def test_thinned_and_missing_steps_name_their_neighbours(control, box, monkeypatch):
    monkeypatch.setattr(thinning, "_TIERS", ((2, 1), (100, 3)))
    await run_steps(control, box, 6)

    assert [it.step for it in await steps_of(box) if it.status == "thinned"] == [1, 2, 4]
    with pytest.raises(NotFoundError, match=r"Step 2 .* was thinned\. .* are 0 and 3\."):
        await box.fork(step=2)
    with pytest.raises(NotFoundError, match=r"Step 70 .* does not exist\. .* is 6\.") as raised:
        await box.rollback(step=70)
    assert (raised.value.code, raised.value.field) == ("step_not_found", "step")
    with pytest.raises(NotFoundError, match="has no history"):
        await (await control.create()).fork(step=0)


def test_the_thinning_policy_is_the_documented_one():
    stored = list(range(3001))

    kept = sorted(set(stored) - set(thinning.steps_to_thin(stored)))

    assert kept == [*range(0, 1001, 100), *range(1010, 2801, 10), *range(2801, 3001)]


async def test_at_the_quota_commands_run_and_deleting_the_history_frees_the_storage(control):
    async def used():
        return (await control.client.get_organisation("acme")).used_stored_bytes

    box = await control.create(await control.new_tenant("acme"), history=True)
    await run_steps(control, box, 1)
    assert await used() > 0
    await control.database.value("UPDATE organisations SET max_stored_mib = 0")

    assert (await box.run("exit 4")).exit_code == 4
    assert await statuses(box) == ["stored", "stored", "over_quota"]
    with pytest.raises(NotFoundError, match="storage quota was full"):
        await box.fork(step=2)
    await box.history.delete()
    await control.reconcile(storage.collect_garbage)
    assert await used() == 0
    assert {(step.status, step.output) for step in await steps_of(box)} == {("deleted", None)}


async def test_a_failed_upload_is_retried_and_holds_up_a_drain(control, box, worker):
    async def host_status():
        await control.reconcile(evacuation.evacuate_hosts)
        return (await control.client.fleet.host(worker.name)).status

    worker.fail_next("store", OUTAGE)
    await run_steps(control, box, 1)
    await box.delete()
    await control.client.fleet.drain(worker.name)

    assert (await steps_of(box))[1].problem == OUTAGE.detail
    assert await host_status() == "draining"
    await control.advance(11)
    await control.reconcile(save_remaining_steps)
    assert await statuses(box) == ["stored", "stored"]
    assert await host_status() == "cordoned"


async def test_a_failed_capture_loses_the_step_and_not_the_next_command(control, box, worker):
    worker.fail_next("capture", OUTAGE)

    await run_steps(control, box, 2)

    assert await statuses(box) == ["stored", "lost", "stored"]


async def test_fencing_a_host_loses_only_the_steps_that_were_not_stored(control, box, worker):
    await run_steps(control, box, 1)
    worker.fail_next("store", OUTAGE)
    await run_steps(control, box, 1)

    with worker.frozen():
        await control.advance(100)
        await control.client.fence_host(worker.name)
        assert await statuses(box) == ["stored", "stored", "lost"]
        assert (await box.rollback(step=1)).host != worker.name
