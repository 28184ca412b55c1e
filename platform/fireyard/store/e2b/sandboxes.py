"""Sandboxes' terms and deadlines, and the list of them as E2B's API filters it."""

from dataclasses import dataclass
from datetime import datetime

from fireyard.model.e2b import E2bSettings
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import ROWS, SandboxRow, change
from fireyard.store.tenancy.keys import Caller

_IS_OURS = "id = $1 AND state <> 'deleted'"


@dataclass(frozen=True)
class Filter:
    states: list[str]
    metadata: dict[str, str]
    hidden_labels: list[str]
    template: str | None
    started_after: datetime | None
    is_oldest_first: bool


async def set_terms(
    database: Database, sandbox_id: str, terms: E2bSettings, deadline: float | datetime
) -> SandboxRow | None:
    """`deadline` is a time, or seconds from now. What follows it is as the terms say."""
    return await _set_deadline(database, sandbox_id, terms.model_dump(), deadline, terms.pauses)


async def amend_terms(database: Database, sandbox_id: str, **changes: object) -> SandboxRow | None:
    """A sandbox that has no terms gets none."""
    return await change(
        database,
        f"""UPDATE sandboxes SET e2b = e2b || $2, expires_at = CASE
            WHEN suspends_at IS NOT NULL AND $2 ? 'paused_retention'
            THEN suspends_at + ($2 ->> 'paused_retention')::bigint * interval '1 s' ELSE expires_at
        END WHERE {_IS_OURS}""",
        *(sandbox_id, changes),
    )


async def set_deadline(
    database: Database,
    sandbox_id: str,
    terms: E2bSettings,
    deadline: float | datetime,
    resumes: bool,
) -> SandboxRow | None:
    """Unless it `resumes`, one that has lapsed is left as it is."""
    changes: dict[str, object] = {"boots": terms.boots_after_timeout}
    return await _set_deadline(database, sandbox_id, changes, deadline, terms.pauses, resumes)


async def lapse(database: Database, sandbox_id: str, boots: bool) -> SandboxRow | None:
    """From now on it counts as paused."""
    return await _set_deadline(database, sandbox_id, {"boots": boots}, 0, pauses=True)


async def list_visible(
    database: Database,
    caller: Caller,
    wanted: Filter,
    cursor: tuple[datetime, str] | None,
    limit: int,
) -> list[SandboxRow]:
    beyond, order = (">", "ASC") if wanted.is_oldest_first else ("<", "DESC")
    return await database.page(
        SandboxRow,
        f"""SELECT * FROM ({ROWS}) AS sandbox
        WHERE project_id = $1 AND state IN ('running', 'paused', 'suspended') AND NOT has_expired
            AND CASE WHEN has_lapsed OR state <> 'running' THEN 'paused' ELSE 'running' END
                = ANY ($2)
            AND metadata @> $3 AND NOT metadata ?| $4
            AND coalesce($5 IN (template, substring(template FROM '^[^:@]+')), true)
            AND coalesce(created_at >= $6, true)
            AND coalesce((created_at, id) {beyond} ($7, $8), true)
        ORDER BY created_at {order}, id {order} LIMIT $9""",
        *(caller.project_id, wanted.states, wanted.metadata, wanted.hidden_labels),
        *(wanted.template, wanted.started_after, *(cursor or (None, None)), limit),
    )


async def _set_deadline(
    database: Database,
    sandbox_id: str,
    changes: dict[str, object],
    deadline: float | datetime,
    pauses: bool,
    even_if_lapsed: bool = True,
) -> SandboxRow | None:
    """It counts as activity, so no suspend begins for the deadline that it replaces."""
    at = "coalesce($3, now() + make_interval(secs => $4))"
    return await change(
        database,
        f"""UPDATE sandboxes SET e2b = coalesce(e2b, '{{}}') || $2, active_at = now(),
            suspends_at = CASE WHEN $5 THEN {at} END,
            expires_at = {at} + interval '1 s' * CASE WHEN NOT $5 THEN 0
                ELSE ((coalesce(e2b, '{{}}') || $2) ->> 'paused_retention')::bigint END
        WHERE {_IS_OURS} AND ($6 OR suspends_at <= clock_timestamp() IS NOT TRUE)""",
        *(sandbox_id, changes),
        *((deadline, None) if isinstance(deadline, datetime) else (None, deadline)),
        *(pauses, even_if_lapsed),
    )
