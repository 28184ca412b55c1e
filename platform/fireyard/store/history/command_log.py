"""The command log. An entry is written before its command starts, and completed at the end."""

from datetime import datetime

from fireyard.model.fields import Model
from fireyard.model.history import LoggedCommand
from fireyard.store.database import WITHOUT_WAITING, Database
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_BATCH = 50_000
_IS_OPEN = "sandbox_id = :sandbox_id AND ended_at IS NULL"


class NewEntry(Model):
    """A command that is about to start."""

    id: str
    key_id: str
    command: str
    user: str
    cwd: str
    env_names: list[str]


class Entry(LoggedCommand):
    """An entry, with the number that is its cursor."""

    number: int


async def add(database: Database, sandbox: SandboxRow, entry: NewEntry) -> None:
    """Add an entry. A retried request keeps its entry, unless its command did not start."""
    await database.value(
        """INSERT INTO command_log AS old (
            sandbox_id, organisation_id, timeline, id, key_id, command, "user", cwd, env_names
        ) VALUES (
            :sandbox_id, :organisation_id, :timeline, :id, :key_id, :command, :user, :cwd,
            :env_names
        ) ON CONFLICT (sandbox_id, id, timeline) DO UPDATE
        SET key_id = :key_id, command = :command, "user" = :user, cwd = :cwd,
            env_names = :env_names, started_at = now(), ended_at = NULL, reason = NULL
        WHERE old.reason = 'not_started'""",
        sandbox_id=sandbox.id,
        organisation_id=sandbox.organisation_id,
        timeline=sandbox.timeline,
        **entry.model_dump(),
    )


async def end(
    database: Database,
    sandbox_id: str,
    command_id: str,
    reason: str,
    exit_code: int | None = None,
    ended_at: datetime | None = None,
    is_durable: bool = False,
) -> int | None:
    """Complete an entry, and return its number. Returns None if the entry was already complete.

    The time comes from the guest, so it is kept within what is possible. Unless `is_durable`, the
    commit does not wait for the disk, because the guest can be asked again.
    """
    number: int | None = await database.value(
        f"""UPDATE command_log SET reason = :reason, exit_code = :exit_code,
            ended_at = greatest(started_at, least(:ended_at, now()))
        WHERE {_IS_OPEN} AND number = (
            SELECT max(number) FROM command_log WHERE sandbox_id = :sandbox_id AND id = :command_id
        ) RETURNING number{"" if is_durable else f", {WITHOUT_WAITING}"}""",
        sandbox_id=sandbox_id,
        command_id=command_id,
        reason=reason,
        exit_code=exit_code,
        ended_at=ended_at,
    )
    return number


async def list_open(
    database: Database, sandbox_id: str, command_id: str | None = None
) -> list[Entry]:
    """Return the newest entries whose commands have no recorded end."""
    query = f"""SELECT * FROM command_log WHERE {_IS_OPEN} AND id = coalesce(:command_id, id)
        ORDER BY reason NULLS FIRST, number DESC LIMIT 1000"""
    return await database.all(Entry, query, sandbox_id=sandbox_id, command_id=command_id)


async def note_present(
    database: Database, sandbox: SandboxRow, present: list[str], starting_seconds: float
) -> None:
    """Mark the unfinished commands that the guest no longer has as lost, and the others as not.

    A command that was logged in the last `starting_seconds` may not have reached the guest yet.
    """
    await database.value(
        f"""UPDATE command_log SET reason = CASE WHEN id <> ALL (:present) THEN 'lost' END
        WHERE {_IS_OPEN} AND (reason IS NULL) = (id <> ALL (:present)) AND (
            timeline < :timeline OR started_at < now() - make_interval(secs => :seconds)
        )""",
        sandbox_id=sandbox.id,
        timeline=sandbox.timeline,
        present=present,
        seconds=starting_seconds,
    )


async def list_after(database: Database, sandbox_id: str, after: int, limit: int) -> list[Entry]:
    """Return a page of a sandbox's log, oldest first."""
    return await database.page(
        Entry,
        """SELECT number, entry.id, key_id, command, "user", cwd, env_names, entry.started_at,
            ended_at, exit_code,
            coalesce(entry.reason, CASE WHEN state IN ('failed', 'deleted') THEN 'lost' END)
                AS reason
        FROM command_log AS entry JOIN sandboxes ON sandboxes.id = sandbox_id
        WHERE sandbox_id = :sandbox_id AND number > :after ORDER BY number LIMIT :limit""",
        sandbox_id=sandbox_id,
        after=after,
        limit=limit,
    )


async def trim(database: Database, kept: int) -> None:
    """Delete a batch of the oldest entries of organisations that have more than `kept`."""
    await database.value(
        """DELETE FROM command_log WHERE (sandbox_id, number) IN (
            SELECT excess.* FROM organisations, LATERAL (
                SELECT sandbox_id, number FROM command_log WHERE organisation_id = organisations.id
                ORDER BY number DESC OFFSET :kept LIMIT :batch
            ) AS excess JOIN sandboxes ON sandboxes.id = sandbox_id AND quarantine IS NULL
        )""",
        kept=kept,
        batch=_BATCH,
    )
