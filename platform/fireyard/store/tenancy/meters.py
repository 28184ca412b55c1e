"""Usage. Triggers advance each organisation's meters, and record them once a minute."""

from datetime import datetime

from fireyard.model.records import Demand, Usage
from fireyard.store.database import Database

_METERS = ("starts", "sandbox_hours", "vcpu_hours", "memory_gib_hours", "stored_gib_hours")
_COLUMNS = ", ".join(_METERS)
_FIRST_SCHEMA_WITH_CHANGES = 14


async def purge(database: Database, older_than_seconds: float) -> None:
    """Delete old meter changes, and the old hourly readings that release 0.1.0 took."""
    for table in ("meter_changes", "meter_readings"):
        statement = f"DELETE FROM {table} WHERE at < now() - make_interval(secs => :seconds)"
        await database.value(statement, seconds=older_than_seconds)


async def between(
    database: Database, organisation: str, since: datetime | None, until: datetime | None
) -> Usage | None:
    """Return the usage in a period, whose ends move forward to a whole minute or to now."""
    differences = ", ".join(f"last.{name} - first.{name} AS {name}" for name in _METERS)
    async with database.transaction() as transaction:
        statement = "UPDATE organisations SET metered_at = now() WHERE name = :organisation"
        await transaction.value(statement, organisation=organisation)
        return await transaction.one(
            Usage,
            f"""SELECT name AS organisation, first.at AS since, last.at AS until, {differences}
            FROM organisations AS owner,
                LATERAL ({_reading_at("coalesce(:since::timestamptz, '-infinity')")}) AS first,
                LATERAL ({_reading_at("coalesce(:until::timestamptz, 'infinity')")}) AS last
            WHERE name = :organisation""",
            organisation=organisation,
            since=since,
            until=until,
        )


async def list_demand(
    database: Database,
    since: datetime,
    until: datetime | None,
    retention_seconds: float,
    limit: int,
) -> list[Demand]:
    """Return the demand at each whole minute of a period, as far as it was recorded.

    A row of `meter_changes` has the usage just before the row's time. So the usage at a whole
    minute is that of the next row, or the present usage if there is no next row.
    """
    return await database.all(
        Demand,
        """WITH minutes AS (
            SELECT first + step * interval '1 minute' AS time
            FROM date_trunc('minute', interval '59.999999 seconds' + greatest(
                :since::timestamptz, now() - make_interval(secs => :retention_seconds),
                (SELECT applied_at FROM schema_migrations WHERE version = :first_version)
            )) AS first, generate_series(0, :limit - 1) AS step
        ) SELECT time, coalesce(sum(used.used_sandboxes), 0) AS sandboxes,
            coalesce(sum(used.used_memory_mib), 0) AS memory_mib
        FROM minutes LEFT JOIN organisations AS owner ON owner.created_at < time
        LEFT JOIN LATERAL ((
            SELECT at, used_sandboxes, used_memory_mib FROM meter_changes
            WHERE organisation_id = owner.id AND at >= time ORDER BY at LIMIT 1
        ) UNION ALL SELECT 'infinity', owner.used_sandboxes, owner.used_memory_mib
            ORDER BY at LIMIT 1
        ) AS used ON true
        WHERE time <= least(:until::timestamptz, now()) GROUP BY time ORDER BY time""",
        since=since,
        until=until,
        retention_seconds=retention_seconds,
        first_version=_FIRST_SCHEMA_WITH_CHANGES,
        limit=limit,
    )


def _reading_at(time: str) -> str:
    """Select `owner`'s earliest known reading at or after `time`, or else the present one."""
    minute = f"date_trunc('minute', {time} + interval '59.999999 seconds')"
    return f"""
        SELECT owner.metered_at AS at, {", ".join(f"owner.{name}" for name in _METERS)}
        UNION ALL SELECT owner.metered_since, {", ".join("0" * len(_METERS))}
            WHERE owner.metered_since >= {time}
        UNION ALL (
            SELECT at, {_COLUMNS} FROM meter_readings
            WHERE organisation_id = owner.id AND at >= {time} ORDER BY at LIMIT 1
        ) UNION ALL (
            SELECT moment, starts, sandbox_hours + hours * used_sandboxes,
                vcpu_hours + hours * used_vcpus,
                memory_gib_hours + hours * used_memory_mib / 2 ^ 10,
                stored_gib_hours + hours * used_stored_bytes / 2 ^ 30
            FROM meter_changes, greatest(since, {minute}) AS moment,
                LATERAL (SELECT date_part('epoch', moment - since) / 3600 AS hours) AS elapsed
            WHERE organisation_id = owner.id AND at >= {minute} ORDER BY at LIMIT 1
        ) ORDER BY at LIMIT 1"""
