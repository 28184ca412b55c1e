"""The table in `state_machine.py` describes what really happens to sandboxes' rows."""

import pytest

from fireyard.control.controllers.evacuation import evacuate_hosts
from fireyard.control.sandboxes.state_machine import OPERATIONS, STATES
from fireyard.model.errors import Code, FireyardError, UnavailableError
from fireyard.model.sandboxes import State
from harness.platform import REPOSITORY

RECORD_CHANGES = """
    CREATE TABLE changes (operation text, before text, after text);
    CREATE FUNCTION record_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO changes VALUES (OLD.operation, OLD.state, NEW.state);
        RETURN NULL;
    END $$;
    CREATE TRIGGER record_change AFTER UPDATE OF sequence ON sandboxes FOR EACH ROW
        WHEN (OLD.operation IS NOT NULL) EXECUTE FUNCTION record_change()
"""


async def crash(control, box):
    host = control.workers[(await box.refresh()).host]
    host.vms[box.id] = host.vms[box.id].model_copy(update={"status": "broken"})
    await host.send_heartbeat()
    await control.settle()


async def drain(control, box):
    host = (await box.refresh()).host
    await control.client.fleet.drain(host)
    await control.reconcile(evacuate_hosts)
    await control.client.fleet.uncordon(host)


async def test_a_sandbox_makes_exactly_the_changes_that_the_table_lists(control):
    async with control.database.connection() as connection:
        await connection.execute(RECORD_CHANGES)

    box = await control.create()
    for pause_first in (False, True):
        for request in (box.checkpoint, lambda: drain(control, box), box.suspend):
            if pause_first:
                await box.pause()
            await request()
            await box.resume()
    await crash(control, box)
    await box.resume(from_disk=True)
    await crash(control, box)
    await control.advance(control.settings.failed_retention_seconds + 1)
    await control.reconcile()
    await control.advance(control.settings.controller_seconds + 1)
    await control.reconcile()
    await box.delete()
    await (await control.create()).delete()

    async with control.database.connection() as connection:
        seen = {tuple(row) for row in await connection.fetch("TABLE changes")}
    assert seen == {
        (name, state, spec.ends_in or state)
        for name, spec in OPERATIONS.items()
        for state in spec.recorded_in
    }


@pytest.mark.parametrize(
    ("before", "method", "failing_call"),
    [
        ("running", "pause", "pause"),
        ("running", "checkpoint", "capture"),
        ("running", "suspend", "store"),
        ("paused", "suspend", "capture"),
        ("paused", "resume", "unpause"),
        ("suspended", "resume", "start"),
    ],
)
async def test_an_error_from_the_worker_leaves_the_sandbox_as_it_was(
    control, before, method, failing_call
):
    box = await control.create()
    await {"running": box.refresh, "paused": box.pause, "suspended": box.suspend}[before]()
    for worker in control.workers.values():
        worker.fail_next(failing_call, UnavailableError(Code.STORAGE_FAILED, "It broke."))

    with pytest.raises(FireyardError, match="It broke"):
        await getattr(box, method)()

    row = await control.services.executor.get(box.id)
    assert (row.state, row.operation, row.holds_host) == (before, None, before != "suspended")


async def test_a_busy_host_is_skipped_without_evicting_its_pooled_vms(start_control):
    control = await start_control(pools={"warm": {"min_size": 1, "max_size": 1}})
    busy, other = await control.add_worker(), await control.add_worker()
    await control.reconcile()
    pooled = set(busy.vms)
    busy.fail_next("start", UnavailableError(Code.HOST_BUSY, "Its boot queue is full."))

    box = await control.create(memory_mib=1024)

    assert box.info.host == other.name
    assert set(busy.vms) == pooled != set()
    assert busy.count("start") == 2  # The pooled VM, and one try at the sandbox.


def test_the_architecture_page_has_the_table():
    page = (REPOSITORY / "docs/architecture.md").read_text()

    assert set(STATES) == set(State)
    for state, meaning in STATES.items():
        assert f"| `{state}` | {meaning} |" in page
    for name, spec in OPERATIONS.items():
        cells = [
            f"`{name}`",
            ", ".join(spec.recorded_in),
            spec.summary,
            spec.ends_in or "unchanged",
            f"`{spec.undo.__name__}`" if spec.undo else "retried",
        ]
        assert f"| {' | '.join(cells)} |" in page
