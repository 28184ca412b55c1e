"""Taking a sandbox back to an earlier snapshot, for a rollback or a recovery.

The snapshot's memory has the volumes mounted, so the volumes must go back too. Their newer data is
first copied to backup volumes.
"""

from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.save import begin_disk_save, begin_save
from fireyard.model.errors import Code, ConflictError, UnavailableError
from fireyard.model.hosts import HostInfo
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.history import steps
from fireyard.store.lifecycle import events, transitions
from fireyard.store.lifecycle.sandbox_rows import RESIDENT, OperationDetail, SandboxRow
from fireyard.store.storage import snapshots, volume_backups, volumes
from fireyard.store.storage.snapshots import SnapshotRow


async def find_snapshot(
    database: Database, sandbox: SandboxRow, snapshot_id: str | None
) -> SnapshotRow:
    """Return the snapshot that the sandbox is to be restored from."""
    if snapshot := await snapshots.find(database, snapshot_id):
        return snapshot
    detail = f"The snapshot for sandbox {sandbox.id} was deleted during this request."
    raise ConflictError(Code.SNAPSHOT_DAMAGED, detail)


async def save_volumes(database: Database, executor: Executor, sandbox: SandboxRow) -> bool:
    """Store the volume data that only the sandbox's host has, ignoring the storage quota.

    The sandbox must have no operation. Returns False if another request changed the sandbox first.
    """
    if sandbox.state in RESIDENT:
        recorded = await begin_save(database, sandbox, OperationDetail(is_forced=True))
    elif sandbox.state != State.FAILED or not sandbox.left_disk or sandbox.disk_snapshot_id:
        return True
    elif sandbox.host_is_lost:
        return await _skip_backup(database, sandbox)
    else:  # Volumes are saved when a sandbox fails, except when its host has rebooted.
        try:
            recorded = await begin_disk_save(database, sandbox)
            return await _await_save(executor, recorded)
        except UnavailableError as error:
            if error.code != Code.UPGRADE_IN_PROGRESS:
                raise
            return await _skip_backup(database, sandbox)
    return await _await_save(executor, recorded)


async def rewind(
    database: Database,
    sandbox: SandboxRow,
    snapshot: SnapshotRow,
    rollback_key: str | None = None,
    host: HostInfo | None = None,
) -> SandboxRow | None:
    """Give up the sandbox's current state, and record a resume on `host` if a host is given."""
    async with database.transaction() as transaction:
        failed_disk = await snapshots.find(transaction, sandbox.disk_snapshot_id)
        rewound = await transitions.rewind(transaction, sandbox, snapshot.id, rollback_key, host)
        if rewound is None:
            return None
        for slot, volume in enumerate(sandbox.volumes):
            if not volume.is_written_back:
                continue
            # None stands for the volume's current version.
            for version in [None, failed_disk.volumes[slot]] if failed_disk else [None]:
                older = snapshot.volumes[slot]
                if name := await volume_backups.add(transaction, volume.id, version, older):
                    detail = f"Volume {volume.name} went back. Its newer data is in volume {name}."
                    await events.add(transaction, sandbox.id, "volume_backed_up", detail)
        await steps.go_back(transaction, sandbox.id, snapshot.id)
        await volumes.publish(transaction, rewound, snapshot.volumes)
        return rewound


async def _await_save(executor: Executor, recorded: SandboxRow | None) -> bool:
    if recorded:
        await executor.await_operation(recorded)
    return recorded is not None


async def _skip_backup(database: Database, sandbox: SandboxRow) -> bool:
    detail = f"Any volume data that only host {sandbox.host} has could not be backed up."
    await events.add(database, sandbox.id, "volume_backup_skipped", detail)
    return True
