"""Usage. A trigger runs each organisation's meters, and they are read once an hour."""

from datetime import datetime

from fireyard.model.records import Usage
from fireyard.store.database import Database

_METERS = ("starts", "sandbox_hours", "vcpu_hours", "memory_gib_hours", "stored_gib_hours")
_COLUMNS = ", ".join(_METERS)


async def take_readings(database: Database, retention_seconds: float) -> None:
    """Unless they have been taken in this hour."""
    query = (
        "SELECT EXISTS (SELECT FROM meter_readings WHERE at >= date_trunc('hour', now(), 'UTC'))"
    )
    if await database.value(query):
        return
    await database.value(
        f"""WITH read AS (
            UPDATE organisations SET metered_at = now() RETURNING id, metered_at, {_COLUMNS}
        ), forgotten AS (
            DELETE FROM meter_readings WHERE at < now() - make_interval(secs => $1)
        ) INSERT INTO meter_readings SELECT * FROM read""",
        retention_seconds,
    )


async def between(
    database: Database, organisation: str, since: datetime | None, until: datetime | None
) -> Usage | None:
    """Both ends are the first reading at or after that time, so adjoining periods add up."""
    differences = ", ".join(f"last.{name} - first.{name} AS {name}" for name in _METERS)
    return await database.one(
        Usage,
        f"""WITH organisation AS (
            UPDATE organisations SET metered_at = now() WHERE name = $1 RETURNING *
        ), readings AS (
            SELECT metered_at AS at, {_COLUMNS}, true AS is_now FROM organisation
            UNION ALL SELECT metered_since, {", ".join("0" * len(_METERS))}, false FROM organisation
            UNION ALL SELECT at, {_COLUMNS}, false FROM meter_readings
            WHERE organisation_id = (SELECT id FROM organisation)
        ) SELECT $1 AS organisation, first.at AS since, last.at AS until, {differences} FROM
            (SELECT * FROM readings WHERE at < $2 IS NOT TRUE OR is_now ORDER BY at LIMIT 1) first,
            (SELECT * FROM readings WHERE at >= $3 OR is_now ORDER BY at LIMIT 1) last""",
        *(organisation, since, until),
    )
