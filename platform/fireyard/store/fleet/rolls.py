"""Rolls. At most one is unfinished."""

from typing import Literal

from fireyard.model.fields import Model
from fireyard.model.fleet import ChangeRoll, RollInfo, Stranded
from fireyard.store.database import Database

_UNFINISHED = "state IN ('running', 'paused', 'failed')"
_REASON_CHARACTERS = 4000


class Progress(Model):
    version: str | None = None
    """What the groups were launching when the roll last looked."""
    leaving: list[str] = []
    """The instances of the batch that is under way."""
    awaited: dict[str, int] = {}
    """The new hosts that each group must have in service before those are drained."""


class RollRow(RollInfo):
    id: int
    state: Literal["running", "paused", "failed", "done", "cancelled"]
    progress: Progress

    @property
    def is_unfinished(self) -> bool:
        return self.state not in ("done", "cancelled")


async def latest(database: Database) -> RollRow | None:
    return await database.one(RollRow, "SELECT * FROM rolls ORDER BY id DESC LIMIT 1")


async def start(database: Database, batch: int, replaces_all: bool) -> RollRow | None:
    """Returns None if another is unfinished."""
    statement = """INSERT INTO rolls (batch, replaces_all) VALUES ($1, $2)
        ON CONFLICT DO NOTHING RETURNING *"""
    return await database.one(RollRow, statement, batch, replaces_all)


async def change(database: Database, changes: ChangeRoll) -> RollRow | None:
    """A cancelled roll takes with it the hosts that have not passed their trial."""
    return await database.one(
        RollRow,
        f"""WITH changed AS (
            UPDATE rolls SET state = coalesce($1, state), batch = coalesce($2, batch),
                may_strand = coalesce($3, may_strand),
                stranded = CASE $1 WHEN 'running' THEN NULL ELSE stranded END,
                reason = CASE
                    WHEN $1 <> state THEN format('An operator has set it to `%s`.', $1) ELSE reason
                END
            WHERE {_UNFINISHED} RETURNING *
        ), untried AS (
            UPDATE hosts SET status = 'draining', cause = 'roll' FROM changed
            WHERE status = 'on_trial' AND changed.state = 'cancelled'
        ) SELECT * FROM changed""",
        *(changes.state, changes.batch, changes.may_strand),
    )


async def note_progress(database: Database, roll: RollRow, progress: Progress) -> None:
    statement = "UPDATE rolls SET progress = $2 WHERE id = $1"
    await database.value(statement, roll.id, progress.model_dump())


async def report(database: Database, roll: RollRow, reason: str, is_done: bool = False) -> bool:
    """Only while it runs."""
    statement = """UPDATE rolls SET reason = $2, state = CASE WHEN $3 THEN 'done' ELSE state END
        WHERE id = $1 AND state = 'running' RETURNING true"""
    return bool(await database.value(statement, roll.id, reason, is_done))


async def fail(database: Database, reason: str, stranded: Stranded) -> None:
    await database.value(
        f"UPDATE rolls SET state = 'failed', reason = $1, stranded = $2 WHERE {_UNFINISHED}",
        *(reason.replace("\0", "")[:_REASON_CHARACTERS], stranded.model_dump()),
    )
