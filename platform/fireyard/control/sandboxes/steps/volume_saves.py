"""Storing a sandbox's volumes in the object store.

A volume is saved with each durable snapshot of its writer, and when the writer fails or is deleted.
"""

from fireyard.control.workers.client import Workers
from fireyard.model.snapshots import Captured
from fireyard.store.database import Database
from fireyard.store.lifecycle import events
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import stored_objects, volume_losses, volumes

_UNFLUSHED = "Its VM ended without flushing its disks. Only what the guest had synced was saved."
_REBOOTED = "Its host restarted. Its volumes have only what was last saved."
_WRITE_ERROR = (
    "A write to one of its disks failed. Check its files. Saves report this until the sandbox is "
    "suspended and resumed."
)
_FORCED = (
    "It had to be saved although its guest did not flush its disks. Only the snapshot's memory "
    "holds the unwritten data, which reaches the disks after a normal resume."
)


async def choose_versions(
    database: Database, sandbox: SandboxRow, captured: Captured, is_free: bool
) -> list[str]:
    """Record a snapshot's volume versions, and return those that its host is to store or check."""
    if not captured.volumes:
        return []
    owner = sandbox.organisation_id
    rows = await stored_objects.add(database, "volume", owner, captured.volumes, is_free)
    drives = zip(captured.volumes, sandbox.volumes, strict=True)
    written = {version for version, volume in drives if volume.is_written_back}
    # Only its writer converts a version that release 0.1.0 stored, because that replaces it.
    return [
        row.id
        for row in rows
        if row.bytes is None or (not is_free and (row.manifest or row.id in written))
    ]


async def detach(database: Database, workers: Workers, sandbox: SandboxRow) -> None:
    """End the VM of a failed or deleted sandbox, and save the volumes that it could write."""
    if not sandbox.writes_volumes:
        return
    detached = await workers.detach_volumes(sandbox)
    versions = detached.ids
    loss = _WRITE_ERROR if detached.has_lost_writes else None
    if detached.is_unflushed:
        loss = _UNFLUSHED if versions else _REBOOTED
    if loss:
        await volume_losses.record(database, sandbox.id, loss)
    if len(versions) == len(sandbox.volumes):  # Otherwise the VM never started.
        drives = zip(versions, sandbox.volumes, strict=True)
        written = [version for version, volume in drives if volume.is_written_back]
        # Unchanged versions are included, so that the worker verifies them while it has a copy.
        rows = await stored_objects.add(database, "volume", sandbox.organisation_id, written)
        await workers.store_detached(sandbox, [row.id for row in rows])
        await volumes.publish(database, sandbox, versions)
        if sandbox.holds_host and not loss:
            await volume_losses.clear(database, sandbox)


async def publish_captured(database: Database, saved: SandboxRow, captured: Captured) -> None:
    """Make a stored snapshot's drives the volumes' content, and record whether it is complete."""
    await volumes.publish(database, saved, captured.volumes)
    loss = _WRITE_ERROR if captured.has_lost_writes else _FORCED if captured.is_unflushed else None
    if loss is None:
        await volume_losses.clear(database, saved)
    elif saved.writes_volumes:
        await volume_losses.record(database, saved.id, loss)
    else:
        await events.add(database, saved.id, "unflushed", loss)
