"""Usage. Triggers advance each organisation's meters, and record them once a minute."""

from datetime import datetime

from fireyard.model.records import Usage
from fireyard.store.database import Database

_METERS = ("starts", "sandbox_hours", "vcpu_hours", "memory_gib_hours", "stored_gib_hours")
_COLUMNS = ", ".join(_METERS)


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
