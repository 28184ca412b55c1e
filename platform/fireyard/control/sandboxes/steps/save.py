"""The step of `save` and `suspend`, and the snapshot pipeline that a move also uses.

A snapshot is made in two phases. Capture pauses the VM, and writes memory and disk to the host's
data disk. Upload stores the pages that differ from the sandbox's previous save. During the upload,
the VM runs again, except in a suspend or a move.
"""

from fireyard.control.sandboxes.steps import volume_saves
from fireyard.control.sandboxes.steps.context import StepContext
from fireyard.control.workers.client import Workers
from fireyard.model.errors import Code, FireyardError, UnavailableError
from fireyard.model.sandboxes import State
from fireyard.model.snapshots import Captured, CaptureLeftDisk, CaptureRequest, StoreSnapshot
from fireyard.store.lifecycle import sandboxes, transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import checkpoints, snapshots, stored_objects
from fireyard.store.storage.snapshots import SnapshotRow


async def save_sandbox(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Take the sandbox's pending snapshot, and make it the last save if it is to be durable."""
    if sandbox.state == State.FAILED:
        return await _save_failed_disk(context, sandbox)
    detail, stays_paused = sandbox.operation_detail, sandbox.operation == "suspend"
    captured = await capture(context, sandbox, stays_paused, detail.is_durable)
    if not detail.is_durable:  # A fork whose children stay on this host needs no upload.
        await snapshots.note_captured(context.database, captured)
    elif not await upload(context, sandbox, captured):
        return None
    async with context.database.transaction() as transaction:
        if not (saved := await transitions.finish_save(transaction, sandbox)):
            return None
        if detail.is_durable:
            await volume_saves.publish_captured(transaction, saved, captured)
        if detail.checkpoint_id and detail.checkpoint_name:
            await checkpoints.add(transaction, saved, detail.checkpoint_id, detail.checkpoint_name)
        return await sandboxes.find(transaction, sandbox.id)


async def capture(
    context: StepContext, sandbox: SandboxRow, stays_paused: bool, is_durable: bool = True
) -> Captured:
    """Have the worker write the sandbox's pending snapshot to its data disk."""
    request = CaptureRequest(
        snapshot_id=str(sandbox.pending_snapshot_id),
        stays_paused=stays_paused,
        is_durable=is_durable,
        is_forced=sandbox.operation_detail.is_forced,
        is_automatic=_is_automatic(sandbox),
    )
    return await context.workers.capture(sandbox, request)


async def upload(
    context: StepContext, sandbox: SandboxRow, captured: Captured, for_history: bool = False
) -> SnapshotRow | None:
    """Store a captured snapshot and its volumes. Return None if the snapshot was discarded."""
    database, owner = context.database, sandbox.organisation_id
    # The platform's own saves leave a running copy, so only a sample of old packs is checked.
    is_free = _is_automatic(sandbox) and not for_history
    async with database.transaction() as transaction:
        await stored_objects.lock_organisation(transaction, owner)
        if not await snapshots.note_captured(transaction, captured):
            return None
        await stored_objects.add(transaction, "snapshot", owner, [captured.id], is_free)
        volumes = await volume_saves.choose_versions(transaction, sandbox, captured, is_free)
    request = StoreSnapshot(
        snapshot_id=captured.id,
        volumes=volumes,
        is_background=for_history or sandbox.operation_detail.automatic == "background",
        is_thorough=not (is_free or for_history),
    )
    await context.workers.store(sandbox, request)
    if stored := await snapshots.note_stored(database, captured.id):
        return stored
    cause = f"Host {sandbox.host} did not store all of sandbox {sandbox.id}. Try again."
    raise UnavailableError(Code.STORAGE_FAILED, cause)


def _is_automatic(sandbox: SandboxRow) -> bool:
    return bool(sandbox.operation_detail.automatic) or sandbox.operation == "move"


async def _save_failed_disk(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Store the disk that a failed sandbox left on its host. Its last save is kept too."""
    try:
        if not (captured := await _capture_failed_disk(context.workers, sandbox)):
            return await transitions.discard_left_disk(context.database, sandbox)
        if not await upload(context, sandbox, captured):
            return None
    except UnavailableError as error:
        if error.code != Code.HOST_UNREACHABLE:
            raise
        # No VM is affected, so undoing is safe. Retrying would block a recovery from the last save.
        detail = f"The disk of sandbox {sandbox.id} is on host {sandbox.host}. {error.detail}"
        raise UnavailableError(Code.STORAGE_FAILED, detail) from error
    return await transitions.finish_disk_save(context.database, sandbox)


async def _capture_failed_disk(workers: Workers, sandbox: SandboxRow) -> Captured | None:
    """Return None if the host has no disk, or only the disk of a start that never finished."""
    request = CaptureLeftDisk(snapshot_id=str(sandbox.pending_snapshot_id), size=sandbox.size)
    try:
        captured = await workers.capture_left_disk(sandbox, request)
    except FireyardError as error:
        if error.code == Code.SANDBOX_FAILED:
            return None
        raise
    return captured if len(captured.volumes) == len(sandbox.volumes) else None
