"""Taking a sandbox back to an earlier snapshot, in a rollback or a recovery.

The snapshot's memory has the volumes mounted, so volumes must go back with it. Their newer data is
kept in backups.
"""

from fireyard.control.sandboxes import failed_disks
from fireyard.control.sandboxes.executor import Executor
from fireyard.model.errors import Code, UnavailableError
from fireyard.model.hosts import HostInfo
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.lifecycle import events, transitions
from fireyard.store.lifecycle.sandbox_rows import RESIDENT, OperationDetail, SandboxRow
from fireyard.store.storage import snapshots, volume_backups, volumes
from fireyard.store.storage.snapshots import SnapshotRow


async def save_volumes(database: Database, operations: Executor, sandbox: SandboxRow) -> bool:
    """Store what only the sandbox's host has of its volumes. The row must have no operation.

    Returns False if another request changed the sandbox first. No quota prevents the save.
    """
    if not sandbox.writes_volumes:
        return True
    if sandbox.state in RESIDENT:
        async with database.transaction() as together:
            begun = await operations.begin_save(
                together, sandbox, OperationDetail(), is_rescue=True
            )
        if begun:
            await operations.see_through(begun)
        return begun is not None
    if sandbox.state != State.FAILED or not sandbox.left_disk or sandbox.disk_snapshot_id:
        return True
    # Volumes are saved when a sandbox fails, but not if the cause was a reboot of its host.
    if not sandbox.host_is_lost:
        try:
            if begun := await failed_disks.begin(database, sandbox):
                await operations.see_through(begun)
            return begun is not None
        except UnavailableError as error:
            if error.code != Code.NO_CAPACITY:  # That code means that an upgrade is under way.
                raise
    detail = f"Any volume data that only host {sandbox.host} has could not be backed up."
    await events.add(database, sandbox.id, "volume_backup_skipped", detail)
    return True


async def rewind(
    database: Database,
    sandbox: SandboxRow,
    source: SnapshotRow,
    key: str | None = None,
    host: HostInfo | None = None,
) -> SandboxRow | None:
    """Give up the sandbox's present, and begin to resume it on `host` if one is given."""
    async with database.transaction() as together:
        left = await snapshots.find(together, sandbox.disk_snapshot_id)
        rewound = await transitions.rewind(together, sandbox, source.id, key, host)
        if rewound is None:
            return None
        for slot, volume in enumerate(sandbox.volumes):
            if not volume.is_written_back:
                continue
            for version in [None, left.volumes[slot]] if left else [None]:
                name = await volume_backups.add(together, volume.id, version, source.volumes[slot])
                if name:
                    detail = f"Volume {volume.name} went back. Its newer data is in volume {name}."
                    await events.add(together, sandbox.id, "volume_backed_up", detail)
        await volumes.publish(together, rewound, source.volumes)
        return rewound
