"""Whether this database has seen all that happened, or has just come back from a gap."""

import math

from fireyard.store.database import Database


async def tick(database: Database, gap_seconds: float) -> None:
    await database.value(
        """UPDATE continuity SET ticked_at = now(), gap_ended_at = CASE
            WHEN ticked_at < now() - make_interval(secs => $1) THEN now() ELSE gap_ended_at
        END WHERE ticked_at > now() - make_interval(secs => $1 / 10) IS NOT TRUE""",
        float(gap_seconds),
    )


async def seconds_since_gap(database: Database) -> float:
    query = "SELECT extract(epoch FROM now() - gap_ended_at)::float FROM continuity"
    seconds: float | None = await database.value(query)
    return math.inf if seconds is None else seconds


async def awaits_a_host(database: Database, silence_seconds: float) -> bool:
    """Whether a gap has just ended, and a host that was there before has yet to say what it has."""
    query = """SELECT EXISTS (
        SELECT FROM continuity, hosts
        WHERE gap_ended_at > now() - make_interval(secs => $1)
            AND last_heartbeat_at < gap_ended_at AND lost_at < gap_ended_at IS NOT TRUE
    )"""
    return bool(await database.value(query, silence_seconds))
