"""Sandboxes' E2B settings and deadlines, and the list of sandboxes as E2B's API filters it."""

from dataclasses import dataclass
from datetime import datetime

from fireyard.model.e2b import E2bSettings
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import ROWS, SandboxRow, change
from fireyard.store.tenancy.keys import Caller


@dataclass(frozen=True)
class Filter:
    """Which sandboxes a list shows, and in which order. `states` are E2B's states."""

    states: list[str]
    metadata: dict[str, str]
    hidden_labels: list[str]
    template: str | None
    started_after: datetime | None
    is_oldest_first: bool


async def set_settings(
    database: Database, sandbox_id: str, terms: E2bSettings, deadline: float | datetime
) -> SandboxRow | None:
    """Store a sandbox's E2B settings, and its deadline: a time, or seconds from now."""
    return await _set_deadline(database, sandbox_id, terms.model_dump(), deadline, terms.pauses)


async def update_settings(
    database: Database, sandbox_id: str, **changes: object
) -> SandboxRow | None:
    """Change some E2B settings. A sandbox that has no E2B settings gets none."""
    return await change(
        database,
        """UPDATE sandboxes SET e2b = e2b || :changes, expires_at = CASE
            WHEN suspends_at IS NOT NULL AND :changes ? 'paused_retention'
            THEN suspends_at + (:changes ->> 'paused_retention')::bigint * interval '1 s'
            ELSE expires_at
        END WHERE id = :sandbox_id AND state <> 'deleted'""",
        sandbox_id=sandbox_id,
        changes=changes,
    )


async def set_deadline(
    database: Database,
    sandbox_id: str,
    terms: E2bSettings,
    deadline: float | datetime,
    resumes: bool,
) -> SandboxRow | None:
    """Move the deadline. Returns None if the sandbox has timed out, unless `resumes` is set."""
    changes: dict[str, object] = {"boots": terms.boots_after_timeout}
    return await _set_deadline(database, sandbox_id, changes, deadline, terms.pauses, resumes)


async def time_out(database: Database, sandbox_id: str, boots: bool) -> SandboxRow | None:
    """Make the sandbox time out now, so that E2B's API shows it as paused."""
    return await _set_deadline(database, sandbox_id, {"boots": boots}, 0, pauses=True)


async def list_visible(
    database: Database,
    caller: Caller,
    wanted: Filter,
    cursor: tuple[datetime, str] | None,
    limit: int,
) -> list[SandboxRow]:
    """Return a page of the project's sandboxes, from just past a creation time and id."""
    beyond, order = (">", "ASC") if wanted.is_oldest_first else ("<", "DESC")
    cursor_time, cursor_id = cursor or (None, None)
    return await database.page(
        SandboxRow,
        f"""SELECT * FROM ({ROWS}) AS sandbox
        WHERE project_id = :project_id
            AND state IN ('running', 'paused', 'suspended') AND NOT has_expired
            AND CASE WHEN has_timed_out OR state <> 'running' THEN 'paused' ELSE 'running' END
                = ANY (:states)
            AND metadata @> :metadata AND NOT metadata ?| :hidden_labels
            AND coalesce(:template IN (template, substring(template FROM '^[^:@]+')), true)
            AND coalesce(created_at >= :started_after, true)
            AND coalesce((created_at, id) {beyond} (:cursor_time, :cursor_id), true)
        ORDER BY created_at {order}, id {order} LIMIT :limit""",
        project_id=caller.project_id,
        states=wanted.states,
        metadata=wanted.metadata,
        hidden_labels=wanted.hidden_labels,
        template=wanted.template,
        started_after=wanted.started_after,
        cursor_time=cursor_time,
        cursor_id=cursor_id,
        limit=limit,
    )


async def _set_deadline(
    database: Database,
    sandbox_id: str,
    changes: dict[str, object],
    deadline: float | datetime,
    pauses: bool,
    even_if_timed_out: bool = True,
) -> SandboxRow | None:
    # This counts as activity, so that no suspend begins for the deadline that is replaced.
    at = "coalesce(:time, now() + make_interval(secs => :seconds))"
    return await change(
        database,
        f"""UPDATE sandboxes SET e2b = coalesce(e2b, '{{}}') || :changes, active_at = now(),
            suspends_at = CASE WHEN :pauses THEN {at} END,
            expires_at = {at} + interval '1 s' * CASE WHEN NOT :pauses THEN 0
                ELSE ((coalesce(e2b, '{{}}') || :changes) ->> 'paused_retention')::bigint END
        WHERE id = :sandbox_id AND state <> 'deleted'
            AND (:even_if_timed_out OR suspends_at <= clock_timestamp() IS NOT TRUE)""",
        sandbox_id=sandbox_id,
        changes=changes,
        time=deadline if isinstance(deadline, datetime) else None,
        seconds=None if isinstance(deadline, datetime) else deadline,
        pauses=pauses,
        even_if_timed_out=even_if_timed_out,
    )
