"""Builds and their logs. Whoever runs one names its attempt, and is ignored once that is over."""

from datetime import datetime

from fireyard.model import limits
from fireyard.model.builds import BuildInfo, BuildStatus, BuildTemplate, LogEntry
from fireyard.model.fields import Model
from fireyard.model.ids import redact_api_keys
from fireyard.store.database import Database
from fireyard.store.egress.credentials import Encrypted
from fireyard.store.tenancy.keys import Caller

_IS_OURS = "id = $1 AND attempt = $2 AND status = 'building'"


class BuildRow(BuildInfo):
    organisation_id: str
    project_id: str
    key_id: str
    request: BuildTemplate
    request_fingerprint: str
    sealed_logins: Encrypted | None
    attempt: int
    age_seconds: float


class Outcome(Model):
    status: BuildStatus
    release_id: str | None = None
    error: str | None = None
    failed_line: int | None = None
    failed_step: int | None = None


def _rows_of(builds: str) -> str:
    return f"""SELECT build.*, project.name AS project,
            extract(epoch FROM now() - build.created_at) AS age_seconds
        FROM {builds} AS build JOIN projects AS project ON project.id = build.project_id"""


async def add(
    database: Database,
    build_id: str,
    caller: Caller,
    request: BuildTemplate,
    fingerprint: str,
    sealed_logins: Encrypted | None,
) -> BuildRow | None:
    """Returns None if the id is taken, or the project or organisation is at its limit."""
    return await database.one(
        BuildRow,
        f"""WITH added AS (
            INSERT INTO builds (
                id, organisation_id, project_id, key_id, name, shared, request, request_fingerprint,
                sealed_logins
            ) SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9
            WHERE (SELECT count(*) FROM builds WHERE project_id = $3 AND finished_at IS NULL) < $10
                AND (
                    SELECT count(*) FROM builds WHERE organisation_id = $2 AND finished_at IS NULL
                ) < $11
            ON CONFLICT DO NOTHING RETURNING *
        ) {_rows_of("added")}""",
        *(build_id, caller.organisation_id, caller.project_id, caller.id),
        *(request.name, request.shared, request.model_dump(exclude={"logins"}, exclude_unset=True)),
        *(fingerprint, sealed_logins, limits.RUNNING_BUILDS, limits.BUILDS_PER_ORGANISATION),
    )


async def find(database: Database, build_id: str) -> BuildRow | None:
    return await database.one(BuildRow, f"{_rows_of('builds')} WHERE build.id = $1", build_id)


async def list_visible(
    database: Database, caller: Caller, name: str | None, before: tuple[datetime, str], limit: int
) -> list[BuildInfo]:
    return await database.page(
        BuildInfo,
        f"""{_rows_of("builds")} WHERE build.project_id = $1
            AND coalesce(split_part(build.name, ':', 1) = $2, true)
            AND (build.created_at, build.id) < ($3, $4)
        ORDER BY build.created_at DESC, build.id DESC LIMIT $5""",
        *(caller.project_id, name, *before, limit),
    )


async def find_running(database: Database, project_id: str) -> str | None:
    query = "SELECT id FROM builds WHERE project_id = $1 AND finished_at IS NULL"
    build_id: str | None = await database.value(query, project_id)
    return build_id


async def renew(database: Database, build: BuildRow) -> bool:
    statement = f"UPDATE builds SET renewed_at = now() WHERE {_IS_OURS} RETURNING true"
    return bool(await database.value(statement, build.id, build.attempt))


async def take_over_abandoned(database: Database, silence_seconds: float) -> list[BuildRow]:
    return await database.all(
        BuildRow,
        f"""WITH taken AS (
            UPDATE builds SET attempt = attempt + 1, renewed_at = now()
            WHERE finished_at IS NULL AND renewed_at < now() - make_interval(secs => $1) RETURNING *
        ) {_rows_of("taken")}""",
        silence_seconds,
    )


async def count_steps(database: Database, build: BuildRow, run: int = 0, cached: int = 0) -> None:
    await database.value(
        f"UPDATE builds SET steps_run = steps_run + $3, steps_cached = steps_cached + $4 "
        f"WHERE {_IS_OURS}",
        *(build.id, build.attempt, run, cached),
    )


async def finish(database: Database, build: BuildRow, outcome: Outcome) -> bool:
    """A cancellation ends any attempt."""
    finished = await database.value(
        """UPDATE builds SET status = $3, release_id = $4, error = $5, failed_line = $6,
            failed_step = $7, sealed_logins = NULL, finished_at = now()
        WHERE id = $1 AND (attempt = $2 OR $3 = 'cancelled') AND status = 'building'
        RETURNING true""",
        *(build.id, build.attempt, outcome.status, outcome.release_id),
        *(outcome.error and _storable(outcome.error), outcome.failed_line, outcome.failed_step),
    )
    return bool(finished)


async def log(database: Database, build: BuildRow, kind: str, text: str) -> None:
    await database.value(
        f"""WITH counted AS (
            UPDATE builds SET log_entries = log_entries + 1 WHERE {_IS_OURS} RETURNING log_entries
        ) INSERT INTO build_logs (build_id, number, kind, text)
        SELECT $1, log_entries, $3, $4 FROM counted""",
        *(build.id, build.attempt, kind, _storable(text)),
    )


async def read_log(database: Database, build_id: str, after: int, limit: int) -> list[LogEntry]:
    query = "SELECT * FROM build_logs WHERE build_id = $1 AND number > $2::bigint"
    return await database.all(LogEntry, f"{query} ORDER BY number LIMIT $3", build_id, after, limit)


async def purge(database: Database, older_than_seconds: float) -> None:
    statement = "DELETE FROM builds WHERE finished_at < now() - make_interval(secs => $1)"
    await database.value(statement, older_than_seconds)


def _storable(text: str) -> str:
    return redact_api_keys(text).replace("\0", "\ufffd").encode(errors="replace").decode()
