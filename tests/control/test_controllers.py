"""The leader's loops, and the removal of unused objects."""

import asyncio
import logging

from fireyard.control.controllers import storage
from fireyard.control.controllers.leader import Controller, run_controllers_when_leader
from fireyard.model.storage import own_key
from fireyard.store.storage import stored_objects
from harness.waiting import until

DAY = 24 * 3600


async def test_a_controller_that_fails_or_hangs_stops_no_other(control, caplog):
    caplog.set_level(logging.INFO, "fireyard")
    passes = []

    async def failing(services):
        raise KeyError("a bug")

    async def hanging(services):
        await asyncio.Event().wait()

    async def working(services):
        passes.append(services.clock.now())

    async def has_made_three_passes():
        await control.clock.advance(2)
        return len(passes) >= 3

    controllers = [Controller(reconcile, 2) for reconcile in (failing, hanging, working)]
    control.services.background.start(run_controllers_when_leader(control.services, controllers))
    await until(has_made_three_passes)

    metrics = (await control.http.get("/metrics")).text
    assert 'fireyard_controller_failing{controller="failing"} 1' in metrics
    assert 'fireyard_controller_failing{controller="working"} 0' in metrics
    assert caplog.messages.count("this replica now leads") == 1


async def test_controllers_stop_when_leadership_is_lost(control, caplog):
    async def hanging(services):
        try:
            await asyncio.Event().wait()
        finally:
            was_cancelled.set()

    async def losing_the_lock(services):
        await services.database.value(
            "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'"
        )

    async def has_stopped():
        await control.clock.advance(2)
        return was_cancelled.is_set()

    was_cancelled = asyncio.Event()
    controllers = [Controller(hanging, 2), Controller(losing_the_lock, 2)]
    control.services.background.start(run_controllers_when_leader(control.services, controllers))

    await until(has_stopped)
    await until(lambda: "not leading" in caplog.text)


async def test_an_object_that_cannot_be_removed_is_logged_and_blocks_no_other(control, caplog):
    owner = await control.database.value("SELECT id FROM organisations")
    paths = {name: control.objects / own_key("upload", name) for name in ("a", "stuck", "z")}
    await stored_objects.add(control.database, "upload", owner, paths)
    paths["stuck"].mkdir(parents=True)
    paths["a"].touch()
    paths["z"].touch()
    await control.reconcile(storage.collect_garbage)
    await control.advance(2 * DAY)

    await control.reconcile(storage.collect_garbage)

    assert [name for name, path in paths.items() if path.exists()] == ["stuck"]
    assert caplog.text.count("cannot remove the unused object uploads/v1/stuck") == 1
    assert await control.database.value("SELECT array_agg(key) FROM packs") == ["uploads/v1/stuck"]
