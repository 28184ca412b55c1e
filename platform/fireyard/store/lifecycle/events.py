"""Each sandbox's timeline of events.

Triggers record a change of state, host, network or quarantine, a fork and a checkpoint, in the
statement that causes it. They record only the kind and the facts. `describe` makes the text.
"""

from typing import Literal

from fireyard.model.fields import Model
from fireyard.model.records import SandboxEvent
from fireyard.store.database import Database

PoolMiss = Literal["empty", "no_pool", "volumes"]

_DETAIL_CHARACTERS = 1000
_SHORTEST_PHASE_SECONDS = 0.05
_POOL_MISSES: dict[PoolMiss, str] = {
    "empty": "The warm pool had no VM ready.",
    "no_pool": "No warm pool has this template and size.",
    "volumes": "A sandbox with volumes cannot come from a warm pool.",
}


class NumberedEvent(SandboxEvent):
    """An event, with the number that is its cursor."""

    number: int


class SlowCreate(Model):
    """Where the time of a slow create went."""

    format_version: Literal[1] = 1
    phases: list[tuple[str, float]]
    """The name and the seconds of each phase. This is a list, because jsonb reorders keys."""
    pool_miss: PoolMiss | None


class EventFacts(Model):
    """What was recorded about an event. Each kind of event sets only some fields."""

    host: str | None = None
    previous_host: str | None = None
    has_expired: bool = False
    child: str | None = None
    parent: str | None = None
    template: str | None = None
    source: str | None = None
    slow_create: SlowCreate | None = None


class _EventRow(NumberedEvent):
    facts: EventFacts | None
    """None if `detail` is the whole text."""


def describe(kind: str, facts: EventFacts) -> str:
    """Return the text that users see for an event, which may be empty."""
    match kind:
        case "created" if facts.parent:
            return f"Forked from {facts.parent}."
        case "created":
            origin = f"Template {facts.template}, from a {facts.source}."
            return f"{origin} {_explain(facts.slow_create)}" if facts.slow_create else origin
        case "started" | "resumed" | "paused":
            return f"On {facts.host}."
        case "suspended":
            return f"From {facts.host}."
        case "moved":
            return f"From {facts.previous_host} to {facts.host}."
        case "forked":
            return f"Into {facts.child}."
        case "deleted" if facts.has_expired:
            return "Its lifetime was over."
    return ""


def _explain(slow: SlowCreate) -> str:
    total = sum(seconds for _, seconds in slow.phases)
    phases = ", ".join(
        f"{name} {seconds:.1f} s"
        for name, seconds in slow.phases
        if seconds >= _SHORTEST_PHASE_SECONDS
    )
    cause = _POOL_MISSES[slow.pool_miss] if slow.pool_miss else ""
    return f"Took {total:.1f} s: {phases}. {cause}".strip()


async def note_slow_create(database: Database, sandbox_id: str, slow: SlowCreate) -> None:
    """Add the phases of a slow create to the sandbox's `created` event."""
    statement = "UPDATE sandboxes SET slow_create = :slow WHERE id = :sandbox_id"
    await database.value(statement, sandbox_id=sandbox_id, slow=slow.model_dump())


async def add(database: Database, sandbox_id: str, kind: str, detail: str) -> None:
    """Add an event that no trigger records, unless the sandbox's row is gone."""
    await database.value(
        """INSERT INTO sandbox_events (sandbox_id, kind, detail)
        SELECT id, :kind, :detail FROM sandboxes WHERE id = :sandbox_id""",
        sandbox_id=sandbox_id,
        kind=kind,
        detail=detail.replace("\0", "")[:_DETAIL_CHARACTERS],
    )


async def list_before(
    database: Database, sandbox_id: str, before: int, limit: int
) -> list[NumberedEvent]:
    """Return a page of events, newest first.

    The `created` event is read from the sandbox's own row, so that a create writes no event.
    """
    rows = await database.all(
        _EventRow,
        """SELECT * FROM (
            SELECT number, at, kind, detail, facts
            FROM sandbox_events WHERE sandbox_id = :sandbox_id
            UNION ALL SELECT 1, created_at, 'created', '', jsonb_build_object(
                'parent', parent, 'template', template, 'source', source, 'slow_create', slow_create
            ) FROM sandboxes WHERE id = :sandbox_id
        ) AS events WHERE number < :before ORDER BY number DESC LIMIT :limit""",
        sandbox_id=sandbox_id,
        before=before,
        limit=limit,
    )
    return [
        NumberedEvent(
            number=row.number,
            at=row.at,
            kind=row.kind,
            detail=describe(row.kind, row.facts) if row.facts else row.detail,
            phases=dict(slow.phases) if (slow := row.facts and row.facts.slow_create) else None,
        )
        for row in rows
    ]


async def purge(database: Database, older_than_seconds: float) -> None:
    """Delete a batch of old events."""
    await database.value(
        """DELETE FROM sandbox_events WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM sandbox_events
            WHERE at < now() - make_interval(secs => :seconds) LIMIT 10000
        ))""",
        seconds=older_than_seconds,
    )
