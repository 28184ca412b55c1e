"""What goes with a change of state: timeouts, the periodic checkpoint and events."""

from datetime import timedelta

import pytest

from fireyard.model.e2b import E2bSettings
from fireyard.model.errors import ConflictError
from fireyard.model.sandboxes import ForkSandbox
from fireyard.store.e2b import sandboxes as e2b_sandboxes
from fireyard.store.lifecycle import events, inserts, quarantines, sandboxes, transitions
from fireyard.store.storage import checkpoints
from harness.postgres import advance_database_clock

WAYS_TO_RUN = {
    "resume": transitions.finish_start,
    "unpause": transitions.finish_unpause,
    "adopt": lambda database, sandbox: transitions.adopt_running_vm(database, sandbox, "x", 2),
}


@pytest.fixture
async def without_legacy_triggers(database):
    for name in ("legacy_restart_timeout", "legacy_delete_periodic_checkpoint"):
        await database.value(f"DROP TRIGGER {name} ON sandboxes")


async def timed_out(database, **settings):
    await e2b_sandboxes.set_settings(database, "x", E2bSettings(timeout=60, **settings), 60)
    return await e2b_sandboxes.time_out(database, "x", boots=True)


def seconds_left(sandbox):
    deadlines = (sandbox.suspends_at, sandbox.expires_at)
    return tuple(at and (at - sandbox.active_at) / timedelta(seconds=1) for at in deadlines)


async def checkpoint_names(database):
    return await database.value("SELECT array_agg(name ORDER BY name) FROM checkpoints")


async def timeline(database):
    found = await events.list_before(database, "x", 1000, 1000)
    return [(event.kind, event.detail) for event in reversed(found)]


@pytest.mark.usefixtures("sandbox", "without_legacy_triggers")
@pytest.mark.parametrize("way", WAYS_TO_RUN)
@pytest.mark.parametrize(("settings", "expected"), [
    ({"pauses": True}, (60, None)),
    ({"pauses": True, "paused_retention": 1000}, (60, 1060)),
    ({"pauses": False, "paused_retention": 1000}, (None, 60)),
])  # fmt: skip
async def test_a_passed_timeout_restarts_when_the_sandbox_runs(database, way, settings, expected):
    running = await WAYS_TO_RUN[way](database, await timed_out(database, **settings))

    assert seconds_left(running) == expected
    assert (running.has_timed_out, running.e2b.boots) == (False, False)


@pytest.mark.usefixtures("sandbox")
async def test_a_restart_uses_settings_that_changed_during_the_resume(database):
    stale = await timed_out(database, pauses=True, paused_retention=10)
    await e2b_sandboxes.update_settings(database, "x", paused_retention=1000)

    assert seconds_left(await transitions.finish_start(database, stale)) == (60, 1060)


@pytest.mark.usefixtures("sandbox")
async def test_a_deadline_that_was_set_during_the_resume_stays(database):
    stale = await timed_out(database, pauses=True)
    extended = await e2b_sandboxes.set_deadline(database, "x", stale.e2b, 5000, resumes=True)

    assert (await transitions.finish_start(database, stale)).suspends_at == extended.suspends_at


@pytest.mark.usefixtures("sandbox")
async def test_a_transition_that_came_too_late_restarts_nothing(database):
    stale = await timed_out(database, pauses=True)
    await transitions.begin(database, stale, "suspend")

    assert await transitions.finish_unpause(database, stale) is None
    assert (await sandboxes.find(database, "x")).has_timed_out


@pytest.mark.usefixtures("without_legacy_triggers")
@pytest.mark.parametrize("was_read_before_the_save", [False, True])
@pytest.mark.parametrize("delete", ["begin_delete", "expire", "delete_idle", "undo_create"])
async def test_only_the_periodic_checkpoint_goes_with_its_sandbox(
    database, sandbox, delete, was_read_before_the_save
):
    for name in ("kept", "periodic"):
        await checkpoints.add(database, sandbox, name, name)
    await database.value(
        """UPDATE sandboxes SET expires_at = now(), idle = '{"delete_after": 1}'"""
    )
    await advance_database_clock(database, 2)
    if was_read_before_the_save:
        sandbox = sandbox.model_copy(update={"snapshot_id": None})

    assert (await getattr(transitions, delete)(database, sandbox)).state == "deleted"
    assert await checkpoint_names(database) == ["kept"]


async def test_a_delete_that_does_not_happen_keeps_the_periodic_checkpoint(database, sandbox):
    await checkpoints.add(database, sandbox, "periodic", "periodic")

    assert await transitions.expire(database, sandbox) is None
    assert await checkpoint_names(database) == ["periodic"]


async def test_a_replica_of_the_previous_release_needs_only_to_change_the_state(database, sandbox):
    await checkpoints.add(database, sandbox, "periodic", "periodic")
    await timed_out(database, pauses=True, paused_retention=1000)

    await database.value("UPDATE sandboxes SET state = 'running', active_at = now()")
    assert seconds_left(await sandboxes.find(database, "x")) == (60, 1060)

    await database.value("UPDATE sandboxes SET state = 'deleted', snapshot_id = NULL")
    assert await checkpoint_names(database) is None
    assert (await timeline(database))[-2:] == [("resumed", "On x."), ("deleted", "")]


async def fork_once(database, sandbox):
    fork = inserts.NewFork(sandbox, ForkSandbox(), [{}], None, "", "key")
    return await inserts.place_children(database, fork, "x", ["x"])


async def test_the_timeline_describes_each_change(database, sandbox):
    await database.value(
        """INSERT INTO hosts SELECT copy.* FROM hosts,
            jsonb_populate_record(hosts, '{"name": "y"}') AS copy"""
    )
    await checkpoints.add(database, sandbox, "id", "first")
    (child,) = await fork_once(database, sandbox)
    await events.add(database, "x", "undone", "The disk is full.")
    for changes in (
        "state = 'running', operation = 'move', next_host = 'y'",
        "host = 'y', operation = NULL",
        "state = 'paused'",
        "state = 'suspended'",
        "timeline = timeline + 1",
        """network = '{"mode": "internet"}'""",
        """quarantine = '{"reason": "Scanning"}'""",
        "quarantine = NULL",
        "state = 'failed', reason = 'The VM exited.', expires_at = now()",
        "state = 'deleted'",
    ):
        await database.value(f"UPDATE sandboxes SET {changes} WHERE id = 'x'")
    await transitions.finish_start(database, child)

    assert await timeline(database) == [
        ("created", "Template base, from a snapshot."),
        ("checkpointed", "first"),
        ("forked", f"Into {child.id}."),
        ("undone", "The disk is full."),
        ("resumed", "On x."),
        ("moved", "From x to y."),
        ("paused", "On y."),
        ("suspended", "From y."),
        ("rolled_back", ""),
        ("network_changed", '{"mode": "internet"}'),
        ("quarantined", "Scanning"),
        ("released", ""),
        ("failed", "The VM exited."),
        ("deleted", "Its lifetime was over."),
    ]
    of_child = await events.list_before(database, child.id, 1000, 1000)
    assert [event.detail for event in of_child] == ["On x.", "Forked from x."]


async def test_a_quarantined_sandbox_cannot_be_forked(database, sandbox):
    await quarantines.impose(database, "x", "Scanning", by_operator=True)

    with pytest.raises(ConflictError, match="fireyard sandbox release x"):
        await fork_once(database, sandbox)
