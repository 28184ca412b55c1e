"""Every change of a host's status. A function that returns a bool says whether it made the change.

The status `ending` means terminating, and `ended` means terminated.
"""

from fireyard.model.hosts import Cause, HostStatus, SnapshotCompatibility
from fireyard.store.database import Database
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.history.step_saves import UPLOADS_ON_HOST


async def change_status(
    database: Database, host: HostRow, status: HostStatus, cause: Cause | None = None
) -> bool:
    """Set the status, if the host is still as in this row and is not being terminated."""
    return await _change(
        database,
        host,
        "status = :status, cause = :cause, problem = NULL",
        """status = :old_status AND cause IS NOT DISTINCT FROM :old_cause
        AND status NOT IN ('ending', 'ended')""",
        status=status,
        cause=cause,
        old_status=host.status,
        old_cause=host.cause,
    )


async def begin_ending(database: Database, host: HostRow, silence_seconds: float) -> bool:
    """Begin to terminate a drained host, if it has just reported that it is empty.

    No sandbox can be placed on the host afterwards. A host that has the only copy of a failed
    sandbox's disk, or of a step, is not empty.
    """
    return await _change(
        database,
        host,
        "status = 'ending', problem = NULL",
        f"""status = 'draining' AND cause = :cause AND used_sandboxes = 0 AND unknown_vms = '{{}}'
        AND NOT EXISTS ({UPLOADS_ON_HOST})
        AND last_heartbeat_at > now() - make_interval(secs => :silence_seconds) AND NOT EXISTS (
            SELECT FROM sandboxes WHERE host = :name AND state = 'failed'
                AND (holds_host OR left_disk) AND disk_snapshot_id IS NULL
        )""",
        cause=host.cause,
        silence_seconds=silence_seconds,
    )


async def give_up(database: Database, host: HostRow) -> bool:
    """Begin to terminate a host that is still lost, even if it has sandboxes."""
    changes, guard = "status = 'ending', cause = 'lost'", "lost_at = :lost_at AND status <> 'ended'"
    return await _change(database, host, changes, guard, lost_at=host.lost_at)


async def cancel_termination(database: Database, host: HostRow) -> bool:
    """Cancel the termination of a lost host that has reported again, and drain it first."""
    guard = "status = 'ending' AND cause = 'lost' AND lost_at IS NULL"
    return await _change(database, host, "status = 'draining', cause = 'unhealthy'", guard)


async def finish_ending(database: Database, host: HostRow, silence_seconds: float) -> bool:
    """Mark a silent host as terminated. The same transaction must fence its sandboxes."""
    return await _change(
        database,
        host,
        "status = 'ended', last_heartbeat_at = NULL, lost_at = coalesce(lost_at, now())",
        "last_heartbeat_at > now() - make_interval(secs => :silence_seconds) IS NOT TRUE",
        silence_seconds=silence_seconds,
    )


async def link(database: Database, host: HostRow, instance_id: str) -> bool:
    """Record which cloud instance the host is, unless that is already known."""
    return await _change(
        database, host, "instance_id = :instance_id", "instance_id IS NULL", instance_id=instance_id
    )


async def note_problem(database: Database, host: HostRow, problem: str | None) -> None:
    """Set or clear the problem that operators see, unless the host's status has changed."""
    if problem != host.problem:
        changes, guard = "problem = :problem", "status = :status"
        await _change(database, host, changes, guard, problem=problem, status=host.status)


async def record_proof(database: Database, from_kernel: str, loads: SnapshotCompatibility) -> None:
    """Record that a host like `loads` has restored a snapshot made under `from_kernel`."""
    await database.value(
        """INSERT INTO proven_kernels VALUES (:cpu_model, :from_kernel, :to_kernel)
        ON CONFLICT (cpu_model, from_kernel, to_kernel) DO UPDATE SET proven_at = now()""",
        cpu_model=loads.cpu_model,
        from_kernel=from_kernel,
        to_kernel=loads.host_kernel,
    )


async def is_proven_in_this_roll(
    database: Database, from_kernel: str, loads: SnapshotCompatibility
) -> bool:
    """Return whether `record_proof` has recorded these kernels since the latest roll began."""
    is_proven: bool = await database.value(
        """SELECT EXISTS (
            SELECT FROM proven_kernels
            WHERE (cpu_model, from_kernel, to_kernel) = (:cpu_model, :from_kernel, :to_kernel)
                AND proven_at > (SELECT max(started_at) FROM rolls)
        )""",
        cpu_model=loads.cpu_model,
        from_kernel=from_kernel,
        to_kernel=loads.host_kernel,
    )
    return is_proven


async def _change(
    database: Database, host: HostRow, changes: str, guard: str, **parameters: object
) -> bool:
    # Names are reused. `joined_at` tells this host from a later host of the same name.
    statement = f"""UPDATE hosts SET {changes}
        WHERE name = :name AND joined_at = :joined_at AND {guard} RETURNING true"""
    changed = await database.value(
        statement, name=host.name, joined_at=host.joined_at, **parameters
    )
    return bool(changed)
