"""Whether this database has seen all that happened, or has just come back from a gap."""

import math
from datetime import datetime

from fireyard.model.errors import Code, UnavailableError
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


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


async def note_report(database: Database, host: str, last_reply_time: datetime | None) -> None:
    """Record that the host has listed its VMs. Call this before recording its heartbeat.

    If the host has had a reply that this database never gave, the database is from a backup, and
    every other host is awaited. The margin allows for heartbeats that a failover lost.
    """
    await database.value(
        """UPDATE continuity SET (restored_at, unheard_hosts) = (
            SELECT restored_at, array_remove(unheard_hosts, $1) WHERE $1 = ANY (unheard_hosts)
            UNION ALL SELECT now(), ARRAY(
                SELECT name FROM hosts WHERE last_heartbeat_at < $2
                    AND name <> $1 AND (lost_at IS NULL OR used_sandboxes > 0)
            ) WHERE $1 <> ALL (unheard_hosts)
        ) WHERE $1 = ANY (unheard_hosts) OR EXISTS (
            SELECT FROM hosts
            WHERE name = $1 AND last_heartbeat_at < $2::timestamptz - interval '30 seconds'
        )""",
        *(host, last_reply_time),
    )


async def stop_awaiting(database: Database, host: str) -> None:
    statement = "UPDATE continuity SET unheard_hosts = array_remove(unheard_hosts, $1)"
    await database.value(statement, host)


async def require_every_host_heard(database: Database, sandbox: SandboxRow) -> None:
    """Raise if the sandbox may be running on a host that has not reported since a restore."""
    host = await database.value(
        """SELECT min(name) FROM continuity, hosts
        WHERE name = ANY (unheard_hosts) AND status <> 'ended' AND restored_at > $1""",
        sandbox.created_at,
    )
    if host:
        detail = (
            f"Sandbox {sandbox.id} may be running on host {host}, which has not reported since the "
            f"database was restored. If that host is off, run `fireyard fleet fence {host}`."
        )
        raise UnavailableError(Code.HOST_UNREACHABLE, detail)
