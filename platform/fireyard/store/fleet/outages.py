"""Detecting outages and restores from a backup, during which the database missed changes.

The leader keeps updating `continuity.ticked_at`. A gap in those updates is an outage.
"""

import math
from datetime import datetime

from fireyard.model.errors import Code, UnavailableError
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


async def tick(database: Database, gap_seconds: float) -> None:
    """Record that control is running. A gap of more than `gap_seconds` ends as an outage now."""
    await database.value(
        """UPDATE continuity SET ticked_at = now(), gap_ended_at = CASE
            WHEN ticked_at < now() - make_interval(secs => :gap_seconds)
                THEN now() ELSE gap_ended_at
        END WHERE ticked_at > now() - make_interval(secs => :gap_seconds / 10) IS NOT TRUE""",
        gap_seconds=float(gap_seconds),
    )


async def seconds_since_gap(database: Database) -> float:
    """Return the time since the last outage ended, or infinity if there has been none."""
    query = "SELECT extract(epoch FROM now() - gap_ended_at)::float FROM continuity"
    seconds: float | None = await database.value(query)
    return math.inf if seconds is None else seconds


async def awaits_a_host(database: Database, silence_seconds: float) -> bool:
    """Return whether an outage has just ended, and a host has not yet reported since."""
    query = """SELECT EXISTS (
        SELECT FROM continuity, hosts
        WHERE gap_ended_at > now() - make_interval(secs => :silence_seconds)
            AND last_heartbeat_at < gap_ended_at AND lost_at < gap_ended_at IS NOT TRUE
    )"""
    return bool(await database.value(query, silence_seconds=silence_seconds))


async def note_report(database: Database, host: str, last_reply_time: datetime | None) -> None:
    """Record that the host has listed its VMs. Call this before recording its heartbeat.

    If the host has had a reply that this database never gave, the database is from a backup, and
    every other host is awaited. The margin allows for heartbeats that a failover lost.
    """
    await database.value(
        """UPDATE continuity SET (restored_at, unheard_hosts) = (
            SELECT restored_at, array_remove(unheard_hosts, :host) WHERE :host = ANY (unheard_hosts)
            UNION ALL SELECT now(), ARRAY(
                SELECT name FROM hosts WHERE last_heartbeat_at < :last_reply_time
                    AND name <> :host AND (lost_at IS NULL OR used_sandboxes > 0)
            ) WHERE :host <> ALL (unheard_hosts)
        ) WHERE :host = ANY (unheard_hosts) OR EXISTS (
            SELECT FROM hosts WHERE name = :host
                AND last_heartbeat_at < :last_reply_time::timestamptz - interval '30 seconds'
        )""",
        host=host,
        last_reply_time=last_reply_time,
    )


async def stop_awaiting(database: Database, host: str) -> None:
    """Stop waiting for a host to report after a restore."""
    statement = "UPDATE continuity SET unheard_hosts = array_remove(unheard_hosts, :host)"
    await database.value(statement, host=host)


async def require_every_host_heard(database: Database, sandbox: SandboxRow) -> None:
    """Raise if the sandbox may be running on a host that has not reported since a restore."""
    host = await database.value(
        """SELECT min(name) FROM continuity, hosts
        WHERE name = ANY (unheard_hosts) AND status <> 'ended' AND restored_at > :created_at""",
        created_at=sandbox.created_at,
    )
    if host:
        detail = (
            f"Sandbox {sandbox.id} may be running on host {host}, which has not reported since the "
            f"database was restored. If that host is off, run `fireyard fleet fence {host}`."
        )
        raise UnavailableError(Code.HOST_UNREACHABLE, detail)
