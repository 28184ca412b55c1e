"""Every change of a host's status. Each says whether it was made."""

from fireyard.model.hosts import Cause, HostStatus, SnapshotCompatibility
from fireyard.store.database import Database
from fireyard.store.fleet.hosts import HostRow


async def change_status(
    database: Database, host: HostRow, status: HostStatus, cause: Cause | None = None
) -> bool:
    """Only if it is still as in this row, and has not begun to end."""
    return await _change(
        database,
        host,
        "status = $3, cause = $4, problem = NULL",
        "status = $5 AND cause IS NOT DISTINCT FROM $6 AND status NOT IN ('ending', 'ended')",
        *(status, cause, host.status, host.cause),
    )


async def begin_ending(database: Database, host: HostRow, silence_seconds: float) -> bool:
    """Only if it has just said that it holds nothing. Nothing can be put on it afterwards.

    The only copy of a failed sandbox's disk counts as something that it holds.
    """
    return await _change(
        database,
        host,
        "status = 'ending', problem = NULL",
        """status = 'draining' AND cause = $3 AND used_sandboxes = 0 AND unknown_vms = '{}'
        AND last_heartbeat_at > now() - make_interval(secs => $4) AND NOT EXISTS (
            SELECT FROM sandboxes WHERE host = $1 AND state = 'failed'
                AND (holds_host OR left_disk) AND disk_snapshot_id IS NULL
        )""",
        *(host.cause, silence_seconds),
    )


async def give_up(database: Database, host: HostRow) -> bool:
    """Begin to end a host that is still lost, whatever it holds."""
    guard = "lost_at = $3 AND status <> 'ended'"
    return await _change(database, host, "status = 'ending', cause = 'lost'", guard, host.lost_at)


async def reprieve(database: Database, host: HostRow) -> bool:
    """One that was given up for lost has spoken again, and is drained first after all."""
    guard = "status = 'ending' AND cause = 'lost' AND lost_at IS NULL"
    return await _change(database, host, "status = 'draining', cause = 'unhealthy'", guard)


async def finish_ending(database: Database, host: HostRow, silence_seconds: float) -> bool:
    """Only once it is silent. In the same transaction, its sandboxes must be fenced."""
    return await _change(
        database,
        host,
        "status = 'ended', last_heartbeat_at = NULL, lost_at = coalesce(lost_at, now())",
        "last_heartbeat_at > now() - make_interval(secs => $3) IS NOT TRUE",
        silence_seconds,
    )


async def link(database: Database, host: HostRow, instance_id: str) -> bool:
    return await _change(database, host, "instance_id = $3", "instance_id IS NULL", instance_id)


async def note_problem(database: Database, host: HostRow, problem: str | None) -> None:
    if problem != host.problem:
        await _change(database, host, "problem = $3", "status = $4", problem, host.status)


async def record_proof(database: Database, from_kernel: str, loads: SnapshotCompatibility) -> None:
    await database.value(
        """INSERT INTO proven_kernels VALUES ($1, $2, $3)
        ON CONFLICT (cpu_model, from_kernel, to_kernel) DO UPDATE SET proven_at = now()""",
        *(loads.cpu_model, from_kernel, loads.host_kernel),
    )


async def is_proven_in_this_roll(
    database: Database, from_kernel: str, loads: SnapshotCompatibility
) -> bool:
    query = """SELECT FROM proven_kernels WHERE (cpu_model, from_kernel, to_kernel) = ($1, $2, $3)
        AND proven_at > (SELECT max(started_at) FROM rolls)"""
    arguments = (loads.cpu_model, from_kernel, loads.host_kernel)
    return bool(await database.value(f"SELECT EXISTS ({query})", *arguments))


async def _change(
    database: Database, host: HostRow, changes: str, guard: str, *arguments: object
) -> bool:
    """The time at which it joined tells it from a later host of the same name."""
    statement = f"""UPDATE hosts SET {changes}
        WHERE name = $1 AND joined_at = $2 AND {guard} RETURNING true"""
    return bool(await database.value(statement, host.name, host.joined_at, *arguments))
