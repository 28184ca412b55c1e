"""Every change of a sandbox's state or operation.

Each returns the changed row, or None if the sandbox has changed since the row that it was given.
Only `fail`, `begin_delete`, `expire` and `fence` pre-empt what is in flight.
"""

from fireyard.model.hosts import HostInfo
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import (
    Operation,
    OperationDetail,
    SandboxRow,
    change,
    change_all,
)

_REASON_CHARACTERS = 4000
_NEXT_SEQUENCE = """sequence = greatest(
    sequence + 1, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint
)"""
_STEP = f"state_changed_at = now(), {_NEXT_SEQUENCE}"
_DELETED = """state = 'deleted', operation = CASE WHEN holds_host OR left_disk THEN 'delete' END,
    env = '{}', snapshot_id = NULL, pending_snapshot_id = NULL"""
_DELETE = f"UPDATE sandboxes SET {_DELETED}, {_STEP} WHERE id = $1 AND state <> 'deleted'"
_NEXT_GENERATION = "greatest(generation, copy_generation) + 1"
_RESUMING = f"""operation = 'resume', operation_detail = $3, host = $4, vmm = $5, holds_host = true,
    generation = {_NEXT_GENERATION}, next_host = NULL, left_disk = false"""
# A snapshot that was never stored is no durable point.
_ONLY_IF_STORED = """snapshot_id = (
    SELECT id FROM snapshots WHERE id = snapshot_id AND sha256 IS NOT NULL
)"""


async def _advance(
    database: Database,
    sandbox: SandboxRow,
    changes: str,
    *arguments: object,
    guard: str = "true",
    keeps_time: bool = False,
) -> SandboxRow | None:
    """`keeps_time` is for steps that must not prolong a failed sandbox's retention."""
    step = _NEXT_SEQUENCE if keeps_time else _STEP
    statement = (
        f"UPDATE sandboxes SET {changes}, {step} WHERE id = $1 AND sequence = $2 AND {guard}"
    )
    return await change(database, statement, sandbox.id, sandbox.sequence, *arguments)


async def begin(
    database: Database,
    sandbox: SandboxRow,
    operation: Operation,
    detail: OperationDetail | None = None,
    snapshot_id: str | None = None,
    only_if_idle: bool = False,
) -> SandboxRow | None:
    """`only_if_idle` adds to the premise that there has been no activity since."""
    return await _advance(
        database,
        sandbox,
        "operation = $3, operation_detail = $4, pending_snapshot_id = $5",
        *(operation, (detail or OperationDetail()).model_dump(), snapshot_id),
        sandbox.active_at if only_if_idle else None,
        guard="operation IS NULL AND active_at = coalesce($6, active_at)",
    )


async def begin_resume(
    database: Database, sandbox: SandboxRow, host: HostInfo, from_disk: bool
) -> SandboxRow | None:
    """Take quota, and room on the host."""
    return await _advance(
        database,
        sandbox,
        _RESUMING,
        *(OperationDetail(from_disk=from_disk).model_dump(), host.name, host.vmm),
        guard="(state = 'suspended' OR disk_snapshot_id IS NOT NULL) AND operation IS NULL",
    )


async def begin_disk_save(
    database: Database, sandbox: SandboxRow, snapshot_id: str
) -> SandboxRow | None:
    """Begin to store the disk that a failed sandbox left on its host."""
    return await _advance(
        database,
        sandbox,
        "operation = 'save', operation_detail = '{}', pending_snapshot_id = $3",
        snapshot_id,
        guard="state = 'failed' AND left_disk AND operation IS NULL",
        keeps_time=True,
    )


async def finish_disk_save(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    changes = "operation = NULL, disk_snapshot_id = pending_snapshot_id, pending_snapshot_id = NULL"
    return await _advance(database, sandbox, changes, keeps_time=True)


async def discard_left_disk(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Give up a failed sandbox's disk, both on its host and in the object store."""
    return await _advance(
        database,
        sandbox,
        """operation = CASE WHEN left_disk THEN 'release' END, disk_snapshot_id = NULL,
        pending_snapshot_id = NULL""",
    )


async def begin_move(
    database: Database, sandbox: SandboxRow, host: HostInfo, snapshot_id: str
) -> SandboxRow | None:
    """Take room on the host, beside the room that it has.

    A move after a failed one is forced, so that a guest cannot block a drain by not flushing.
    """
    detail = OperationDetail(is_forced=sandbox.next_host is not None)
    return await _advance(
        database,
        sandbox,
        f"""operation = 'move', next_host = $3, pending_snapshot_id = $4, operation_detail = $5,
        copy_generation = {_NEXT_GENERATION}""",
        *(host.name, snapshot_id, detail.model_dump()),
        guard="operation IS NULL",
    )


async def finish_move(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Make the copy the sandbox. It has been given the egress settings in this row.

    It is refused if its source has confirmed later ones. What follows ends the copy's time as a
    spare, and so is recorded for a paused sandbox too.
    """
    return await _advance(
        database,
        sandbox,
        """host = next_host, next_host = NULL, generation = copy_generation,
        pending_snapshot_id = NULL, egress_version_in_force = $3,
        operation = CASE state WHEN 'paused' THEN 'pause' ELSE 'unpause' END""",
        sandbox.egress_version,
        guard="egress_version_in_force <= $3",
    )


async def finish_start(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Of a create or a resume, whose worker has been given the egress settings in this row."""
    return await _advance(
        database,
        sandbox,
        f"""state = 'running', operation = NULL, active_at = now(), egress_version_in_force = $3,
        reason = NULL, timeline = timeline + $4::boolean::integer, {_ONLY_IF_STORED}""",
        *(sandbox.egress_version, sandbox.operation_detail.from_disk),
    )


async def finish_pause(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    return await _advance(
        database, sandbox, "state = 'paused', operation = NULL, paused_at = now()"
    )


async def finish_unpause(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    return await _advance(
        database,
        sandbox,
        """state = 'running', operation = NULL,
        active_at = CASE state WHEN 'paused' THEN now() ELSE active_at END""",
    )


async def finish_save(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    is_suspend = sandbox.operation == "suspend"
    return await _advance(
        database,
        sandbox,
        """state = $3, operation = $4, pending_snapshot_id = NULL,
        snapshot_id = CASE WHEN $5 THEN pending_snapshot_id ELSE snapshot_id END""",
        *((State.SUSPENDED, "release") if is_suspend else (sandbox.state, None)),
        sandbox.operation_detail.is_durable,
    )


async def undo(
    database: Database, sandbox: SandboxRow, next_operation: Operation | None, pause_seconds: float
) -> SandboxRow | None:
    """Abandon the recorded operation, and record `next_operation` in its place."""
    return await _advance(
        database,
        sandbox,
        """operation = $3, pending_snapshot_id = NULL,
        next_host = CASE operation WHEN 'move' THEN next_host END,
        save_again_at = now() + make_interval(secs => $4)""",
        *(next_operation, pause_seconds),
        keeps_time=(sandbox.state, sandbox.operation) == (State.FAILED, "save"),
    )


async def finish_release(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Of a stop, a release or a delete, which its worker has confirmed."""
    return await _advance(
        database,
        sandbox,
        "operation = NULL, holds_host = false, left_disk = $3",
        sandbox.operation == "stop",
    )


async def rewind(
    database: Database,
    sandbox: SandboxRow,
    snapshot_id: str,
    key: str | None = None,
    host: HostInfo | None = None,
) -> SandboxRow | None:
    """Give up the sandbox's present, and leave it suspended at that snapshot.

    With a `host`, the same statement begins a resume there, so nothing is given up unless there
    is room and quota. A sandbox that holds a host must stay on that host, and keeps its room.
    """
    following = "operation = CASE WHEN holds_host THEN 'release' END"
    arguments: list[object] = []
    if host:
        following, arguments = _RESUMING, [OperationDetail().model_dump(), host.name, host.vmm]
    first = len(arguments) + 3
    return await _advance(
        database,
        sandbox,
        f"""state = 'suspended', reason = NULL, {following}, snapshot_id = ${first},
        last_rollback_key = ${first + 1}, timeline = timeline + 1, active_at = now(),
        volume_loss = NULL""",
        *(*arguments, snapshot_id, key),
        guard="operation IS NULL AND (host = $4 OR NOT holds_host)"
        if host
        else "operation IS NULL",
    )


async def undo_create(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Undo a create, and free its idempotency key and its volumes for another try."""
    return await _advance(database, sandbox, f"{_DELETED}, idempotency_key = NULL, volumes = '[]'")


async def adopt_running_vm(
    database: Database, sandbox: SandboxRow, host: str, generation: int
) -> SandboxRow | None:
    """Take a host's word that the sandbox runs there, in a life later than this database knows."""
    return await _advance(
        database,
        sandbox,
        """state = 'running', reason = NULL, operation = NULL, pending_snapshot_id = NULL,
        host = $3, generation = $4, holds_host = true, timeline = timeline + 1, active_at = now(),
        egress_changes = egress_changes + 1""",
        *(host, generation),
    )


async def fail(database: Database, sandbox: SandboxRow, reason: str) -> SandboxRow | None:
    """A suspend that is under way may already have all that it needs, and is left to find out."""
    return await change(
        database,
        f"""UPDATE sandboxes SET state = 'failed', reason = $3, operation = 'stop',
            volumes = CASE WHEN state = 'creating' AND snapshot_id IS NULL
                THEN '[]' ELSE volumes END,
            pending_snapshot_id = NULL, {_ONLY_IF_STORED}, {_STEP}
        WHERE id = $1 AND generation = $2 AND state IN ('creating', 'running', 'paused')
            AND (operation IS DISTINCT FROM 'suspend' OR sequence = $4)""",
        *(sandbox.id, sandbox.generation, reason.replace("\0", "")[:_REASON_CHARACTERS]),
        sandbox.sequence,
    )


async def begin_delete(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    return await change(database, _DELETE, sandbox.id)


async def expire(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    return await change(database, f"{_DELETE} AND expires_at < now()", sandbox.id)


async def delete_idle(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    guard = "now() - active_at > (idle ->> 'delete_after')::integer * interval '1 s'"
    return await _advance(database, sandbox, _DELETED, guard=guard)


async def fence(database: Database, host: str, reason: str) -> list[SandboxRow]:
    """Whatever it had is dead from now on. Should it come back, it is told to remove all that."""
    return await change_all(
        database,
        f"""UPDATE sandboxes SET operation = NULL, holds_host = false, left_disk = false,
            generation = {_NEXT_GENERATION}, pending_snapshot_id = NULL, {_ONLY_IF_STORED}, {_STEP},
            state = CASE WHEN state IN ('suspended', 'deleted') THEN state ELSE 'failed' END,
            reason = CASE WHEN state IN ('creating', 'running', 'paused') THEN $2 ELSE reason END
        WHERE host = $1 AND (holds_host OR left_disk OR operation IS NOT NULL)""",
        host,
        reason,
    )
