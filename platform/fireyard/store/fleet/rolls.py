"""Rolls, which replace hosts in batches. At most one roll is unfinished."""

from typing import Literal

from fireyard.model.fields import Model
from fireyard.model.fleet import ChangeRoll, RollInfo, Stranded
from fireyard.store.database import Database

_UNFINISHED = "state IN ('running', 'paused', 'failed')"
_REASON_CHARACTERS = 4000


class Progress(Model):
    """Where a roll has got to, so that another leader can continue it."""

    version: str | None = None
    """The launch configuration that the host groups had at the roll's last pass."""
    leaving: list[str] = []
    """The instances of the batch that is under way."""
    awaited: dict[str, int] = {}
    """The new hosts that each group must have in service before `leaving` are drained."""


class RollRow(RollInfo):
    """A roll, with its progress."""

    id: int
    state: Literal["running", "paused", "failed", "done", "cancelled"]
    progress: Progress

    @property
    def is_unfinished(self) -> bool:
        """Return whether the roll is running, or can be set to run again."""
        return self.state not in ("done", "cancelled")


async def latest(database: Database) -> RollRow | None:
    """Return the most recent roll, in any state."""
    return await database.one(RollRow, "SELECT * FROM rolls ORDER BY id DESC LIMIT 1")


async def start(database: Database, batch: int, replaces_all: bool) -> RollRow | None:
    """Start a roll. Returns None if another roll is unfinished."""
    statement = """INSERT INTO rolls (batch, replaces_all) VALUES (:batch, :replaces_all)
        ON CONFLICT DO NOTHING RETURNING *"""
    return await database.one(RollRow, statement, batch=batch, replaces_all=replaces_all)


async def change(database: Database, changes: ChangeRoll) -> RollRow | None:
    """Apply an operator's changes to the unfinished roll, if there is one.

    Cancelling the roll also drains the hosts whose canary has not passed.
    """
    return await database.one(
        RollRow,
        f"""WITH changed AS (
            UPDATE rolls SET state = coalesce(:state, state), batch = coalesce(:batch, batch),
                may_strand = coalesce(:may_strand, may_strand),
                stranded = CASE :state WHEN 'running' THEN NULL ELSE stranded END,
                reason = CASE
                    WHEN :state <> state
                        THEN format('An operator has set it to `%s`.', :state) ELSE reason
                END
            WHERE {_UNFINISHED} RETURNING *
        ), unvalidated AS (
            UPDATE hosts SET status = 'draining', cause = 'roll' FROM changed
            WHERE status = 'on_trial' AND changed.state = 'cancelled'
        ) SELECT * FROM changed""",
        state=changes.state,
        batch=changes.batch,
        may_strand=changes.may_strand,
    )


async def note_progress(database: Database, roll: RollRow, progress: Progress) -> None:
    """Store where the roll has got to."""
    statement = "UPDATE rolls SET progress = :progress WHERE id = :roll_id"
    await database.value(statement, roll_id=roll.id, progress=progress.model_dump())


async def report(database: Database, roll: RollRow, reason: str, is_done: bool = False) -> bool:
    """Set the roll's status text, and perhaps finish it. Returns False if it is not running."""
    statement = """UPDATE rolls
        SET reason = :reason, state = CASE WHEN :is_done THEN 'done' ELSE state END
        WHERE id = :roll_id AND state = 'running' RETURNING true"""
    return bool(await database.value(statement, roll_id=roll.id, reason=reason, is_done=is_done))


async def fail(database: Database, reason: str, stranded: Stranded) -> None:
    """Fail the unfinished roll. `stranded` counts the snapshots that would be unrestorable."""
    await database.value(
        f"""UPDATE rolls SET state = 'failed', reason = :reason, stranded = :stranded
        WHERE {_UNFINISHED}""",
        reason=reason.replace("\0", "")[:_REASON_CHARACTERS],
        stranded=stranded.model_dump(),
    )
