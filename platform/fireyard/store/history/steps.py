"""Adding, finding and discarding steps. `step_saves` takes a step from `pending` to `stored`."""

from datetime import datetime
from typing import Literal

from fireyard.model.fields import Model
from fireyard.model.history import KEPT_STATUSES, Step
from fireyard.model.sandboxes import MachineSize
from fireyard.model.volumes import MountedVolume
from fireyard.store.database import Database
from fireyard.store.storage import stored_objects

NOT_KEPT = "snapshot_id = NULL, settings = NULL"
_BATCH = 10_000


class StepSettings(Model):
    """What a fork of a step needs, besides its snapshot, and what a sandbox can change later."""

    format_version: Literal[1] = 1
    size: MachineSize
    env: dict[str, str]
    volumes: list[MountedVolume]


class StepState(Model):
    """The part of a step that saving and restoring need."""

    step: int
    timeline: int
    status: str
    problem: str | None
    snapshot_id: str | None


class StoredStep(StepState):
    """A step that can be restored now."""

    snapshot_id: str
    settings: StepSettings


class ListedStep(Step):
    """A step, with the period whose egress decisions belong to it."""

    since: datetime | None
    until: datetime


class Neighbours(Model):
    """The nearest steps on each side that can be restored."""

    earlier: int | None
    later: int | None


async def add(database: Database, sandbox_id: str, entry_number: int, output: str | None) -> None:
    """Add the step that follows a command. Call this in the transaction that logs the end."""
    lock = "SELECT true FROM sandboxes WHERE id = :sandbox_id FOR NO KEY UPDATE"
    await database.value(lock, sandbox_id=sandbox_id)
    await database.value(
        """INSERT INTO steps (
            sandbox_id, step, previous, organisation_id, timeline, output,
            command_id, key_id, command, "user", cwd, started_at, ended_at, exit_code, reason
        ) SELECT sandbox.id, latest.step + 1, latest.previous, sandbox.organisation_id,
            sandbox.timeline, :output,
            entry.id, key_id, command, "user", cwd, entry.started_at, ended_at, exit_code,
            entry.reason
        FROM command_log AS entry JOIN sandboxes AS sandbox ON sandbox.id = sandbox_id, (
            SELECT max(step) AS step, max(step) FILTER (WHERE NOT is_abandoned) AS previous
            FROM steps WHERE sandbox_id = :sandbox_id
        ) AS latest WHERE sandbox_id = :sandbox_id AND number = :number""",
        sandbox_id=sandbox_id,
        number=entry_number,
        output=output,
    )


async def go_back(database: Database, sandbox_id: str, snapshot_id: str) -> None:
    """Mark every step as abandoned, except the steps that led to the snapshot."""
    await database.value(
        """WITH RECURSIVE line (step) AS (
            SELECT after_step FROM snapshots WHERE id = :snapshot_id AND sandbox_id = :sandbox_id
            UNION SELECT previous FROM steps JOIN line USING (step) WHERE sandbox_id = :sandbox_id
        ) UPDATE steps SET is_abandoned = NOT is_abandoned
        WHERE sandbox_id = :sandbox_id AND is_abandoned = (step IN (SELECT * FROM line) IS TRUE)""",
        sandbox_id=sandbox_id,
        snapshot_id=snapshot_id,
    )


async def find(database: Database, sandbox_id: str, step: int) -> StepState | None:
    """Return a step, whatever its status."""
    query = "SELECT * FROM steps WHERE sandbox_id = :sandbox_id AND step = :step"
    return await database.one(StepState, query, sandbox_id=sandbox_id, step=step)


async def find_stored(database: Database, sandbox_id: str, step: int) -> StoredStep | None:
    """Return a step if it is stored."""
    query = """SELECT * FROM steps
        WHERE sandbox_id = :sandbox_id AND step = :step AND status = 'stored'"""
    return await database.one(StoredStep, query, sandbox_id=sandbox_id, step=step)


async def find_current(database: Database, sandbox_id: str) -> int:
    """Return the number of the latest step that can be restored and is not abandoned, or 0."""
    query = """SELECT coalesce(max(step), 0) FROM steps
        WHERE sandbox_id = :sandbox_id AND NOT is_abandoned AND status = ANY (:kept)"""
    return int(await database.value(query, sandbox_id=sandbox_id, kept=KEPT_STATUSES))


async def find_neighbours(database: Database, sandbox_id: str, step: int) -> Neighbours:
    """Return the nearest other steps that can be restored."""
    found = await database.one(
        Neighbours,
        """SELECT max(step) FILTER (WHERE step < :step) AS earlier,
            min(step) FILTER (WHERE step > :step) AS later
        FROM steps WHERE sandbox_id = :sandbox_id AND status = ANY (:kept)""",
        sandbox_id=sandbox_id,
        step=step,
        kept=KEPT_STATUSES,
    )
    assert found is not None
    return found


async def list_from(
    database: Database, sandbox_id: str, first: int, limit: int
) -> list[ListedStep]:
    """Return a page of a sandbox's steps, oldest first, without their egress decisions."""
    return await database.page(
        ListedStep,
        """SELECT *, '[]'::jsonb AS egress, 0 AS omitted_egress FROM (
            SELECT *, lag(until) OVER (ORDER BY step) AS since FROM (
                SELECT *, coalesce(captured_at, ended_at) AS until FROM steps
                WHERE sandbox_id = :sandbox_id AND step >= :first::integer - 1
            ) AS timed
        ) AS bounded WHERE step >= :first ORDER BY step LIMIT :limit""",
        sandbox_id=sandbox_id,
        first=first,
        limit=limit,
    )


async def list_stored_numbers(database: Database, sandbox_id: str) -> list[int]:
    """Return the numbers of a sandbox's stored steps, in order."""
    numbers: list[int] = await database.value(
        """SELECT ARRAY(
            SELECT step FROM steps WHERE sandbox_id = :sandbox_id AND status = 'stored' ORDER BY 1
        )""",
        sandbox_id=sandbox_id,
    )
    return numbers


async def thin(
    database: Database, organisation_id: str, sandbox_id: str, numbers: list[int]
) -> None:
    """Discard the snapshots of these steps. Their commands and output stay."""
    async with database.transaction() as transaction:
        await stored_objects.lock_organisation(transaction, organisation_id)
        await transaction.value(
            f"""UPDATE steps SET status = 'thinned', {NOT_KEPT}
            WHERE sandbox_id = :sandbox_id AND step = ANY (:numbers) AND status = 'stored'""",
            sandbox_id=sandbox_id,
            numbers=numbers,
        )


async def delete_all(database: Database, organisation_id: str, sandbox_id: str) -> None:
    """Discard the snapshot and the output of every step of a sandbox."""
    async with database.transaction() as transaction:
        await stored_objects.lock_organisation(transaction, organisation_id)
        await transaction.value(
            f"""UPDATE steps SET status = 'deleted', output = NULL, problem = NULL, {NOT_KEPT}
            WHERE sandbox_id = :sandbox_id AND status <> 'deleted'""",
            sandbox_id=sandbox_id,
        )


async def trim(database: Database, kept: int) -> None:
    """Delete a batch of the oldest steps of organisations that have more than `kept`.

    A sandbox's latest step stays, because the next step's number follows from it.
    """
    await database.value(
        """DELETE FROM steps WHERE (sandbox_id, step) IN (
            SELECT excess.* FROM organisations, LATERAL (
                SELECT sandbox_id, step FROM steps WHERE organisation_id = organisations.id
                ORDER BY ended_at DESC OFFSET :kept
            ) AS excess JOIN sandboxes ON sandboxes.id = sandbox_id AND quarantine IS NULL
            WHERE step < (SELECT max(step) FROM steps WHERE sandbox_id = sandboxes.id) LIMIT :batch
        )""",
        kept=kept,
        batch=_BATCH,
    )
