"""Builds and their logs.

A replica that runs a build passes its attempt number, and is ignored once that attempt is over.
"""

from datetime import datetime

from fireyard.model import limits
from fireyard.model.builds import BuildInfo, BuildStatus, BuildTemplate, LogEntry
from fireyard.model.fields import Model
from fireyard.model.ids import redact_api_keys
from fireyard.store.database import Database
from fireyard.store.egress.credentials import Encrypted
from fireyard.store.tenancy.keys import Caller

_IS_CURRENT_ATTEMPT = "id = :build_id AND attempt = :attempt AND status = 'building'"


class BuildRow(BuildInfo):
    """A build, with its owner and request. `sealed_logins` are encrypted registry logins."""

    organisation_id: str
    project_id: str
    key_id: str
    request: BuildTemplate
    request_fingerprint: str
    sealed_logins: Encrypted | None
    attempt: int
    age_seconds: float


class Outcome(Model):
    """How a build ended."""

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
    encrypted_logins: Encrypted | None,
) -> BuildRow | None:
    """Add a build.

    Returns None if the id is taken, or the project or organisation is at its limit.
    """
    return await database.one(
        BuildRow,
        f"""WITH added AS (
            INSERT INTO builds (
                id, organisation_id, project_id, key_id, name, shared, request, request_fingerprint,
                sealed_logins
            ) SELECT :build_id, :organisation_id, :project_id, :key_id, :name, :shared, :request,
                :fingerprint, :encrypted_logins
            WHERE (
                SELECT count(*) FROM builds WHERE project_id = :project_id AND finished_at IS NULL
            ) < :most_in_project AND (
                SELECT count(*) FROM builds
                WHERE organisation_id = :organisation_id AND finished_at IS NULL
            ) < :most_in_organisation
            ON CONFLICT DO NOTHING RETURNING *
        ) {_rows_of("added")}""",
        build_id=build_id,
        organisation_id=caller.organisation_id,
        project_id=caller.project_id,
        key_id=caller.id,
        name=request.name,
        shared=request.shared,
        request=request.model_dump(exclude={"logins"}, exclude_unset=True),
        fingerprint=fingerprint,
        encrypted_logins=encrypted_logins,
        most_in_project=limits.RUNNING_BUILDS,
        most_in_organisation=limits.BUILDS_PER_ORGANISATION,
    )


async def find(database: Database, build_id: str) -> BuildRow | None:
    """Return a build. The caller must check access."""
    return await database.one(
        BuildRow, f"{_rows_of('builds')} WHERE build.id = :build_id", build_id=build_id
    )


async def list_visible(
    database: Database, caller: Caller, name: str | None, before: tuple[datetime, str], limit: int
) -> list[BuildInfo]:
    """Return a page of the project's builds, newest first."""
    before_time, before_id = before
    return await database.page(
        BuildInfo,
        f"""{_rows_of("builds")} WHERE build.project_id = :project_id
            AND coalesce(split_part(build.name, ':', 1) = :name, true)
            AND (build.created_at, build.id) < (:before_time, :before_id)
        ORDER BY build.created_at DESC, build.id DESC LIMIT :limit""",
        project_id=caller.project_id,
        name=name,
        before_time=before_time,
        before_id=before_id,
        limit=limit,
    )


async def find_running(database: Database, project_id: str) -> str | None:
    """Return the id of any unfinished build of the project."""
    query = "SELECT id FROM builds WHERE project_id = :project_id AND finished_at IS NULL"
    build_id: str | None = await database.value(query, project_id=project_id)
    return build_id


async def renew(database: Database, build: BuildRow) -> bool:
    """Extend the attempt's lease. Returns False if the attempt is over."""
    statement = f"UPDATE builds SET renewed_at = now() WHERE {_IS_CURRENT_ATTEMPT} RETURNING true"
    return bool(await database.value(statement, build_id=build.id, attempt=build.attempt))


async def take_over_abandoned(database: Database, silence_seconds: float) -> list[BuildRow]:
    """Begin a new attempt of each build whose lease has run out, and return those builds."""
    return await database.all(
        BuildRow,
        f"""WITH taken AS (
            UPDATE builds SET attempt = attempt + 1, renewed_at = now()
            WHERE finished_at IS NULL
                AND renewed_at < now() - make_interval(secs => :silence_seconds) RETURNING *
        ) {_rows_of("taken")}""",
        silence_seconds=silence_seconds,
    )


async def count_steps(database: Database, build: BuildRow, run: int = 0, cached: int = 0) -> None:
    """Add to the counts of steps that were run and that came from the cache."""
    await database.value(
        f"UPDATE builds SET steps_run = steps_run + :run, steps_cached = steps_cached + :cached "
        f"WHERE {_IS_CURRENT_ATTEMPT}",
        build_id=build.id,
        attempt=build.attempt,
        run=run,
        cached=cached,
    )


async def finish(database: Database, build: BuildRow, outcome: Outcome) -> bool:
    """End a build and erase its logins. Returns False if the attempt is already over.

    A cancellation ends the build whichever attempt is running.
    """
    finished = await database.value(
        """UPDATE builds SET status = :status, release_id = :release_id, error = :error,
            failed_line = :failed_line, failed_step = :failed_step, sealed_logins = NULL,
            finished_at = now()
        WHERE id = :build_id AND (attempt = :attempt OR :status = 'cancelled')
            AND status = 'building'
        RETURNING true""",
        build_id=build.id,
        attempt=build.attempt,
        status=outcome.status,
        release_id=outcome.release_id,
        error=outcome.error and _storable(outcome.error),
        failed_line=outcome.failed_line,
        failed_step=outcome.failed_step,
    )
    return bool(finished)


async def log(database: Database, build: BuildRow, kind: str, text: str) -> None:
    """Append an entry to the build's log, unless the attempt is over."""
    await database.value(
        f"""WITH counted AS (
            UPDATE builds SET log_entries = log_entries + 1 WHERE {_IS_CURRENT_ATTEMPT}
            RETURNING log_entries
        ) INSERT INTO build_logs (build_id, number, kind, text)
        SELECT :build_id, log_entries, :kind, :text FROM counted""",
        build_id=build.id,
        attempt=build.attempt,
        kind=kind,
        text=_storable(text),
    )


async def read_log(database: Database, build_id: str, after: int, limit: int) -> list[LogEntry]:
    """Return a page of a build's log, oldest first."""
    query = "SELECT * FROM build_logs WHERE build_id = :build_id AND number > :after::bigint"
    return await database.all(
        LogEntry,
        f"{query} ORDER BY number LIMIT :limit",
        build_id=build_id,
        after=after,
        limit=limit,
    )


async def purge(database: Database, older_than_seconds: float) -> None:
    """Delete old finished builds, with their logs."""
    statement = "DELETE FROM builds WHERE finished_at < now() - make_interval(secs => :seconds)"
    await database.value(statement, seconds=older_than_seconds)


def _storable(text: str) -> str:
    return redact_api_keys(text).replace("\0", "\ufffd").encode(errors="replace").decode()
