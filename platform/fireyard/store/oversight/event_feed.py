"""The feed of all sandboxes' events, which a client can follow from a cursor.

Transactions commit in any order, so a number that is drawn when an event happens cannot be a
cursor: a reader could pass it before the event is visible. Triggers therefore put events in an
outbox, and `publish` gives committed events their positions, one batch at a time.

A position is the time of publication in microseconds, or more if events share that time. So
positions still rise after the database is restored from a backup.
"""

from dataclasses import dataclass
from datetime import datetime

from fireyard.model.fields import Model
from fireyard.model.records import FeedEvent
from fireyard.store.database import Database
from fireyard.store.lifecycle.events import EventFacts, describe

_BATCH = 10_000
_NOW = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"


class Bounds(Model):
    """The positions that are in use."""

    purged_through: int
    head: int
    now: int
    has_unpublished: bool


@dataclass(frozen=True)
class Audience:
    """Which events a reader gets. A field that is None matches every event."""

    organisation_id: str | None
    project_id: str | None
    sandbox_id: str | None


class _Row(Model):
    position: int
    sandbox_id: str
    organisation: str
    project: str
    at: datetime
    kind: str
    detail: str
    facts: EventFacts | None


async def read_bounds(database: Database) -> Bounds:
    """Return the feed's bounds."""
    (bounds,) = await database.all(
        Bounds,
        f"""SELECT *, {_NOW} AS now, EXISTS (SELECT FROM event_outbox) AS has_unpublished
        FROM event_feed_bounds""",
    )
    return bounds


async def publish(database: Database) -> int:
    """Move a batch of events from the outbox to the feed, and return the feed's last position."""
    if not (bounds := await read_bounds(database)).has_unpublished:
        return bounds.head
    async with database.transaction() as transaction:
        # The lock on this row makes publishers take turns.
        start = await transaction.value(
            f"SELECT greatest(head, {_NOW}) FROM event_feed_bounds FOR UPDATE"
        )
        head: int = await transaction.value(
            """WITH taken AS (
                DELETE FROM event_outbox
                WHERE number IN (SELECT number FROM event_outbox ORDER BY number LIMIT :batch)
                RETURNING *
            ), published AS (
                INSERT INTO event_feed SELECT :start + row_number() OVER (ORDER BY number),
                    sandbox_id, organisation_id, project_id, at, kind, detail, facts
                FROM taken RETURNING position
            ) UPDATE event_feed_bounds
            SET head = coalesce((SELECT max(position) FROM published), head) RETURNING head""",
            start=start,
            batch=_BATCH,
        )
    return head


async def list_between(
    database: Database, audience: Audience, after: int, through: int, limit: int
) -> list[FeedEvent]:
    """Return a page of events, in order of position."""
    # A condition that is sometimes empty would keep a prepared statement from using the index.
    tenant = (
        "= :organisation_id" if audience.organisation_id else "<> coalesce(:organisation_id, '')"
    )
    sandbox = "= :sandbox_id" if audience.sandbox_id else "<> coalesce(:sandbox_id, '')"
    rows = await database.all(
        _Row,
        f"""SELECT position, sandbox_id, at, kind, detail,
            facts || jsonb_build_object('slow_create', sandbox.slow_create) AS facts,
            organisation.name AS organisation, project.name AS project
        FROM (
            SELECT * FROM event_feed
            WHERE position > :after AND position <= :through AND organisation_id {tenant}
                AND project_id = coalesce(:project_id, project_id) AND sandbox_id {sandbox}
            ORDER BY position LIMIT :limit
        ) AS event
        LEFT JOIN sandboxes AS sandbox ON kind = 'created' AND sandbox.id = sandbox_id
        JOIN organisations AS organisation ON organisation.id = event.organisation_id
        JOIN projects AS project ON project.id = event.project_id ORDER BY position""",
        organisation_id=audience.organisation_id,
        project_id=audience.project_id,
        sandbox_id=audience.sandbox_id,
        after=after,
        through=through,
        limit=limit,
    )
    return [
        FeedEvent(
            cursor=str(row.position),
            sandbox=row.sandbox_id,
            organisation=row.organisation,
            project=row.project,
            at=row.at,
            kind=row.kind,
            detail=describe(row.kind, row.facts) if row.facts else row.detail,
        )
        for row in rows
    ]


async def purge(database: Database, older_than_seconds: float) -> None:
    """Delete a batch of the oldest events."""
    await database.value(
        f"""WITH purged AS (
            DELETE FROM event_feed WHERE position IN (
                SELECT position FROM event_feed
                WHERE position < (SELECT {_NOW} - :microseconds) ORDER BY position LIMIT :batch
            ) RETURNING position
        ) UPDATE event_feed_bounds SET purged_through = (SELECT max(position) FROM purged)
        WHERE EXISTS (SELECT FROM purged)""",
        microseconds=int(older_than_seconds * 1_000_000),
        batch=_BATCH,
    )
