"""Each sandbox's timeline. Triggers write nearly all of it."""

from fireyard.model.records import SandboxEvent
from fireyard.store.database import Database

_DETAIL_CHARACTERS = 1000


class NumberedEvent(SandboxEvent):
    number: int


async def add(database: Database, sandbox_id: str, kind: str, detail: str) -> None:
    statement = "INSERT INTO sandbox_events SELECT id, $2, $3 FROM sandboxes WHERE id = $1"
    detail = detail.replace("\0", "")[:_DETAIL_CHARACTERS]
    await database.value(statement, sandbox_id, kind, detail)


async def list_before(
    database: Database, sandbox_id: str, before: int, limit: int
) -> list[NumberedEvent]:
    return await database.all(
        NumberedEvent,
        """SELECT * FROM (
            SELECT number, at, kind, detail FROM sandbox_events WHERE sandbox_id = $1
            UNION ALL SELECT 1, created_at, 'created', CASE
                WHEN parent IS NOT NULL THEN format('Forked from %s.', parent)
                ELSE format('Template %s, from a %s.', template, source)
            END FROM sandboxes WHERE id = $1
        ) AS events WHERE number < $2 ORDER BY number DESC LIMIT $3""",
        *(sandbox_id, before, limit),
    )


async def purge(database: Database, older_than_seconds: float) -> None:
    await database.value(
        """DELETE FROM sandbox_events WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM sandbox_events WHERE at < now() - make_interval(secs => $1) LIMIT 10000
        ))""",
        older_than_seconds,
    )
