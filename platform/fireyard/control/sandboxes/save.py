"""Recording the operations that take a snapshot. `steps/save.py` runs them.

Each `begin_` function returns the row with the operation recorded, or None if another request
changed the sandbox first.
"""

from collections.abc import Awaitable, Callable
from typing import Literal

from fireyard.control.sandboxes.checks import require_alive
from fireyard.control.sandboxes.executor import Executor
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.leadership import require_no_replica_older_than
from fireyard.store.lifecycle import transitions
from fireyard.store.lifecycle.sandbox_rows import OperationDetail, SandboxRow
from fireyard.store.storage import snapshots

_FAILED_DISKS_SINCE_SCHEMA = 15


async def save_now(database: Database, executor: Executor, sandbox: SandboxRow) -> SandboxRow:
    """Store the sandbox's current state as its last save, which `snapshot_id` then names."""
    while True:
        require_alive(sandbox := await executor.wait_until_idle(sandbox))
        if sandbox.state == State.SUSPENDED:
            return sandbox
        recorded = await begin_save(database, sandbox, OperationDetail())
        sandbox = await executor.complete(sandbox, recorded)
        if recorded and sandbox.snapshot_id == recorded.pending_snapshot_id:
            return sandbox


async def begin_save(
    database: Database,
    sandbox: SandboxRow,
    detail: OperationDetail,
    operation: Literal["save", "suspend"] = "save",
    only_if_idle: bool = False,
) -> SandboxRow | None:
    """Record a save or a suspend.

    Forced saves and automatic saves ignore the storage quota. A forced save also goes ahead if
    the guest does not flush.
    """
    if detail.is_durable and not (detail.is_forced or detail.automatic):
        await snapshots.require_quota(database, sandbox.organisation_id, sandbox.snapshot_id)
    return await begin_with_snapshot(
        database,
        sandbox,
        lambda transaction, snapshot_id: transitions.begin(
            transaction, sandbox, operation, detail, snapshot_id, only_if_idle
        ),
    )


async def begin_disk_save(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Record a save of the disk that a failed sandbox left on its host, ignoring the quota.

    Any host can then boot the disk. The sandbox stays failed and keeps its last save, so nothing
    is lost if the disk does not boot.
    """
    await require_no_replica_older_than(
        database, _FAILED_DISKS_SINCE_SCHEMA, "failed sandboxes' disks"
    )
    return await begin_with_snapshot(
        database,
        sandbox,
        lambda transaction, snapshot_id: transitions.begin_disk_save(
            transaction, sandbox, snapshot_id
        ),
    )


async def begin_with_snapshot(
    database: Database,
    sandbox: SandboxRow,
    begin: Callable[[Database, str], Awaitable[SandboxRow | None]],
) -> SandboxRow | None:
    """Add a pending snapshot, and pass its id to `begin` in the same transaction."""
    async with database.transaction() as transaction:
        snapshot_id = await snapshots.add(transaction, sandbox)
        recorded = await begin(transaction, snapshot_id)
        if recorded is None:
            await snapshots.forget(transaction, snapshot_id)
        return recorded
