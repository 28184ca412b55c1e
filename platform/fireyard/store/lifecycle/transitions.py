"""Every change of a sandbox's state or operation.

Each function takes the row that its caller last read, and returns the changed row. It returns None
if the sandbox has changed since that read, which the column `sequence` shows. Only `fail`,
`begin_delete`, `expire` and `fence` interrupt an operation that is in progress.

The column `timeline` is the restore epoch: it rises whenever the sandbox goes back in time.
"""

from fireyard.model.hosts import HostInfo
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.lifecycle import timeouts
from fireyard.store.lifecycle.groups import Member
from fireyard.store.lifecycle.sandbox_rows import (
    EGRESS_VERSION,
    Operation,
    OperationDetail,
    SandboxRow,
    change,
    change_all,
)
from fireyard.store.storage import checkpoints

_REASON_CHARACTERS = 4000
_NEXT_SEQUENCE = """sequence = greatest(
    sequence + 1, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint
)"""
_STEP = f"state_changed_at = now(), {_NEXT_SEQUENCE}"
_DELETED = """state = 'deleted', operation = CASE WHEN holds_host OR left_disk THEN 'delete' END,
    env = '{}', snapshot_id = NULL, pending_snapshot_id = NULL"""
_UNDONE = f"{_DELETED}, idempotency_key = NULL, volumes = '[]'"
_AS_MEMBERS_WERE_READ = """FROM unnest(:ids::text[], :sequences::bigint[]) AS seen (member, at)
    WHERE id = seen.member AND sequence = seen.at"""
_NEXT_GENERATION = "greatest(generation, copy_generation) + 1"
_RESUMING = f"""operation = 'resume', operation_detail = :detail, host = :host, vmm = :vmm,
    holds_host = true, generation = {_NEXT_GENERATION}, next_host = NULL, left_disk = false"""
# A snapshot that was never stored cannot be the sandbox's last save.
_ONLY_IF_STORED = """snapshot_id = (
    SELECT id FROM snapshots WHERE id = snapshot_id AND sha256 IS NOT NULL
)"""


async def begin(
    database: Database,
    sandbox: SandboxRow,
    operation: Operation,
    detail: OperationDetail | None = None,
    snapshot_id: str | None = None,
    only_if_idle: bool = False,
) -> SandboxRow | None:
    """Record an operation on a sandbox that has none.

    With `only_if_idle`, there must also have been no activity since the row was read.
    """
    return await _advance(
        database,
        sandbox,
        "operation = :operation, operation_detail = :detail, pending_snapshot_id = :snapshot_id",
        guard="operation IS NULL AND active_at = coalesce(:active_at, active_at)",
        operation=operation,
        detail=(detail or OperationDetail()).model_dump(),
        snapshot_id=snapshot_id,
        active_at=sandbox.active_at if only_if_idle else None,
    )


async def begin_resume(
    database: Database, sandbox: SandboxRow, host: HostInfo, from_disk: bool
) -> SandboxRow | None:
    """Begin a resume on `host`, taking quota and room for the vCPUs and memory in `sandbox`.

    Call `snapshots.note_size` before you change those. If the resume is undone, or the sandbox
    later goes back to that snapshot, a trigger then restores the earlier size.
    """
    return await _advance(
        database,
        sandbox,
        f"{_RESUMING}, vcpus = :vcpus, memory_mib = :memory_mib",
        vcpus=sandbox.vcpus,
        memory_mib=sandbox.memory_mib,
        guard="(state = 'suspended' OR disk_snapshot_id IS NOT NULL) AND operation IS NULL",
        detail=OperationDetail(from_disk=from_disk).model_dump(),
        host=host.name,
        vmm=host.vmm,
    )


async def begin_disk_save(
    database: Database, sandbox: SandboxRow, snapshot_id: str
) -> SandboxRow | None:
    """Begin to store the disk that a failed sandbox left on its host."""
    return await _advance(
        database,
        sandbox,
        "operation = 'save', operation_detail = '{}', pending_snapshot_id = :snapshot_id",
        guard="state = 'failed' AND left_disk AND operation IS NULL",
        keeps_time=True,
        snapshot_id=snapshot_id,
    )


async def finish_disk_save(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Record that a failed sandbox's disk is in the object store."""
    changes = "operation = NULL, disk_snapshot_id = pending_snapshot_id, pending_snapshot_id = NULL"
    return await _advance(database, sandbox, changes, keeps_time=True)


async def discard_left_disk(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Discard a failed sandbox's disk, both on its host and in the object store."""
    return await _advance(
        database,
        sandbox,
        """operation = CASE WHEN left_disk THEN 'release' END, disk_snapshot_id = NULL,
        pending_snapshot_id = NULL""",
    )


async def begin_move(
    database: Database, sandbox: SandboxRow, host: HostInfo, snapshot_id: str
) -> SandboxRow | None:
    """Begin a move to `host`. Until the move ends, the sandbox has room on both hosts.

    A move after a failed move is forced, so that a guest cannot block a drain by not flushing.
    """
    return await _advance(
        database,
        sandbox,
        f"""operation = 'move', next_host = :host, pending_snapshot_id = :snapshot_id,
        operation_detail = :detail, copy_generation = {_NEXT_GENERATION}""",
        guard="operation IS NULL",
        host=host.name,
        snapshot_id=snapshot_id,
        detail=OperationDetail(is_forced=sandbox.next_host is not None).model_dump(),
    )


async def finish_move(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Make the copy on the new host the sandbox. The copy must have this row's egress settings.

    Returns None if the old host has confirmed later settings. The next operation tells the worker
    that the copy is no longer a standby VM, so it is recorded for a paused sandbox too.
    """
    return await _advance(
        database,
        sandbox,
        """host = next_host, next_host = NULL, generation = copy_generation,
        pending_snapshot_id = NULL, egress_version_in_force = :egress_version,
        operation = CASE state WHEN 'paused' THEN 'pause' ELSE 'unpause' END""",
        guard="egress_version_in_force <= :egress_version",
        egress_version=sandbox.egress_version,
    )


async def finish_start(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Finish a create or a resume. The worker must have been given this row's egress settings."""
    async with timeouts.restarting(database, sandbox) as scope:
        return await _advance(
            scope,
            sandbox,
            f"""state = 'running', operation = NULL, active_at = now(), reason = NULL,
            started_at = now(), egress_version_in_force = :egress_version,
            timeline = timeline + :from_disk::boolean::integer, {_ONLY_IF_STORED}""",
            egress_version=sandbox.egress_version,
            from_disk=sandbox.operation_detail.from_disk,
        )


async def finish_group_start(
    database: Database, members: list[Member], egress_version: int
) -> list[SandboxRow]:
    """Finish the creates of a group. Return only the rows whose egress settings are behind.

    The workers must have been given settings of `egress_version` for each member that had no
    changes of its own, and no network for the other members.
    """
    return await change_all(
        database,
        f"""UPDATE sandboxes SET state = 'running', operation = NULL, active_at = now(),
            started_at = now(), {_ONLY_IF_STORED}, {_STEP},
            egress_version_in_force = CASE WHEN id = ANY (:changed) THEN -1 ELSE :version END
        {_AS_MEMBERS_WERE_READ}""",
        None,
        f"sandbox.egress_version_in_force < {EGRESS_VERSION}",
        ids=[member.id for member in members],
        sequences=[member.sequence for member in members],
        changed=[member.id for member in members if member.egress_changes],
        version=egress_version,
    )


async def finish_pause(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Record that the worker has paused the VM."""
    return await _advance(
        database, sandbox, "state = 'paused', operation = NULL, paused_at = now()"
    )


async def finish_unpause(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Record that the VM runs. If the sandbox was paused, that counts as activity."""
    async with timeouts.restarting(database, sandbox) as scope:
        return await _advance(
            scope,
            sandbox,
            """state = 'running', operation = NULL,
            active_at = CASE state WHEN 'paused' THEN now() ELSE active_at END""",
        )


async def finish_save(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Finish a save or a suspend. A suspend goes on to `release`, which removes the VM."""
    is_suspend = sandbox.operation == "suspend"
    return await _advance(
        database,
        sandbox,
        """state = :state, operation = :operation, pending_snapshot_id = NULL,
        snapshot_id = CASE WHEN :is_durable THEN pending_snapshot_id ELSE snapshot_id END""",
        state=State.SUSPENDED if is_suspend else sandbox.state,
        operation="release" if is_suspend else None,
        is_durable=sandbox.operation_detail.is_durable,
    )


async def undo(
    database: Database, sandbox: SandboxRow, next_operation: Operation | None, pause_seconds: float
) -> SandboxRow | None:
    """Abandon the recorded operation, and record `next_operation` in its place.

    No automatic save begins for the next `pause_seconds`.
    """
    return await _advance(
        database,
        sandbox,
        """operation = :next_operation, pending_snapshot_id = NULL,
        next_host = CASE operation WHEN 'move' THEN next_host END,
        save_again_at = now() + make_interval(secs => :pause_seconds)""",
        keeps_time=(sandbox.state, sandbox.operation) == (State.FAILED, "save"),
        next_operation=next_operation,
        pause_seconds=pause_seconds,
    )


async def finish_release(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Finish a stop, a release or a delete: the worker has confirmed that the VM is gone."""
    return await _advance(
        database,
        sandbox,
        "operation = NULL, holds_host = false, left_disk = :left_disk",
        left_disk=sandbox.operation == "stop",
    )


async def rewind(
    database: Database,
    sandbox: SandboxRow,
    snapshot_id: str,
    key: str | None = None,
    host: HostInfo | None = None,
) -> SandboxRow | None:
    """Discard the sandbox's current state, and leave the sandbox suspended at that snapshot.

    With a `host`, the same statement begins a resume there, so nothing is discarded unless there
    is room and quota. A sandbox that holds a host must stay on that host, and keeps its room.
    """
    rewound = """state = 'suspended', reason = NULL, snapshot_id = :snapshot_id,
        last_rollback_key = :key, timeline = timeline + 1, active_at = now(), volume_loss = NULL"""
    if host is None:
        return await _advance(
            database,
            sandbox,
            f"{rewound}, operation = CASE WHEN holds_host THEN 'release' END",
            guard="operation IS NULL",
            snapshot_id=snapshot_id,
            key=key,
        )
    return await _advance(
        database,
        sandbox,
        f"{rewound}, {_RESUMING}",
        guard="operation IS NULL AND (host = :host OR NOT holds_host)",
        snapshot_id=snapshot_id,
        key=key,
        detail=OperationDetail().model_dump(),
        host=host.name,
        vmm=host.vmm,
    )


async def adopt_running_vm(
    database: Database, sandbox: SandboxRow, host: str, generation: int
) -> SandboxRow | None:
    """Accept a host's report that the sandbox runs there, at a generation later than the row's."""
    async with timeouts.restarting(database, sandbox) as scope:
        return await _advance(
            scope,
            sandbox,
            """state = 'running', reason = NULL, operation = NULL, pending_snapshot_id = NULL,
            host = :host, generation = :generation, holds_host = true, timeline = timeline + 1,
            active_at = now(), egress_changes = egress_changes + 1""",
            host=host,
            generation=generation,
        )


async def fail(database: Database, sandbox: SandboxRow, reason: str) -> SandboxRow | None:
    """Mark the sandbox as failed, and begin to stop its VM.

    A suspend that began after the row was read is not interrupted: its snapshot may be complete.
    """
    return await change(
        database,
        f"""UPDATE sandboxes SET state = 'failed', reason = :reason, operation = 'stop',
            volumes = CASE WHEN state = 'creating' AND snapshot_id IS NULL
                THEN '[]' ELSE volumes END,
            pending_snapshot_id = NULL, {_ONLY_IF_STORED}, {_STEP}
        WHERE id = :id AND generation = :generation AND state IN ('creating', 'running', 'paused')
            AND (operation IS DISTINCT FROM 'suspend' OR sequence = :sequence)""",
        id=sandbox.id,
        generation=sandbox.generation,
        sequence=sandbox.sequence,
        reason=reason.replace("\0", "")[:_REASON_CHARACTERS],
    )


async def undo_create(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Undo a create, and free its idempotency key and its volumes for another try."""
    return await _delete(
        database, sandbox, _UNDONE, "sequence = :sequence", sequence=sandbox.sequence
    )


async def undo_group_create(database: Database, members: list[Member]) -> list[SandboxRow]:
    """Undo the creates of a group, and return the changed rows."""
    return await change_all(
        database,
        f"UPDATE sandboxes SET {_UNDONE}, {_STEP} {_AS_MEMBERS_WERE_READ}",
        ids=[member.id for member in members],
        sequences=[member.sequence for member in members],
    )


async def withdraw(database: Database, first_id: str) -> list[SandboxRow]:
    """Undo a finished create, or a whole batch, whose caller has left without the reply."""
    statement = f"""UPDATE sandboxes SET {_UNDONE}, {_STEP}
        WHERE (id = :first_id OR fork_id = :first_id) AND state <> 'deleted'"""
    return await change_all(database, statement, first_id=first_id)


async def begin_delete(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Mark the sandbox as deleted. Returns None only if it was already deleted."""
    return await _delete(database, sandbox, _DELETED, "state <> 'deleted'")


async def expire(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Mark the sandbox as deleted, unless its lifetime has been extended meanwhile."""
    return await _delete(database, sandbox, _DELETED, "state <> 'deleted' AND expires_at < now()")


async def delete_idle(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Mark the sandbox as deleted, if it has still been idle for longer than `delete_after`."""
    guard = """sequence = :sequence
        AND now() - active_at > (idle ->> 'delete_after')::integer * interval '1 s'"""
    return await _delete(database, sandbox, _DELETED, guard, sequence=sandbox.sequence)


async def fence(database: Database, host: str, reason: str) -> list[SandboxRow]:
    """Take every sandbox off a host, failing those that had a live VM. Returns the changed rows.

    Their generations rise, so a host that comes back is told to remove its VMs.
    """
    return await change_all(
        database,
        f"""UPDATE sandboxes SET operation = NULL, holds_host = false, left_disk = false,
            generation = {_NEXT_GENERATION}, pending_snapshot_id = NULL, {_ONLY_IF_STORED}, {_STEP},
            state = CASE WHEN state IN ('suspended', 'deleted') THEN state ELSE 'failed' END,
            reason = CASE
                WHEN state IN ('creating', 'running', 'paused') THEN :reason ELSE reason
            END
        WHERE host = :host AND (holds_host OR left_disk OR operation IS NOT NULL)""",
        host=host,
        reason=reason,
    )


async def _advance(
    database: Database,
    sandbox: SandboxRow,
    changes: str,
    *,
    guard: str = "true",
    keeps_time: bool = False,
    **parameters: object,
) -> SandboxRow | None:
    """Apply `changes` if the row is unchanged and `guard` holds.

    `keeps_time` is for steps that must not prolong a failed sandbox's retention.
    """
    return await change(
        database,
        f"""UPDATE sandboxes SET {changes}, {_NEXT_SEQUENCE if keeps_time else _STEP}
        WHERE id = :id AND sequence = :sequence AND {guard}""",
        id=sandbox.id,
        sequence=sandbox.sequence,
        **parameters,
    )


async def _delete(
    database: Database, sandbox: SandboxRow, changes: str, guard: str, **parameters: object
) -> SandboxRow | None:
    """Mark the sandbox as deleted if `guard` holds, and delete its periodic checkpoint with it."""
    statement = f"UPDATE sandboxes SET {changes}, {_STEP} WHERE id = :id AND {guard}"
    # Most sandboxes are never saved, and so have no checkpoint. A transaction would hold their
    # organisation's lock for longer, and slow its creates.
    if sandbox.snapshot_id is None:
        if_unsaved = f"{statement} AND snapshot_id IS NULL"
        if deleted := await change(database, if_unsaved, id=sandbox.id, **parameters):
            return deleted
    async with database.transaction() as transaction:
        if deleted := await change(transaction, statement, id=sandbox.id, **parameters):
            # Only a separate statement sees a checkpoint that was added while the first waited.
            await checkpoints.delete_periodic(transaction, sandbox.id)
        return deleted
