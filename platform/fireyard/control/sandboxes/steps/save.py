"""The step of `save` and `suspend`, and the snapshot pipeline that a move also uses.

A snapshot is made in two phases. Capture pauses the VM, and writes memory and disk to the host's
data disk. Upload copies those files to the object store and verifies them. During the upload, the
VM runs again, except in a suspend or a move.
"""

from dataclasses import dataclass

from fireyard.control.sandboxes.steps import volume_saves
from fireyard.control.sandboxes.steps.context import StepContext
from fireyard.control.workers.client import Workers
from fireyard.model.errors import Code, FireyardError, UnavailableError
from fireyard.model.sandboxes import State
from fireyard.model.snapshots import Captured, CaptureLeftDisk, CaptureRequest, Stored
from fireyard.store.lifecycle import sandboxes, transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import checkpoints, snapshots


async def save_sandbox(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Take the sandbox's pending snapshot, and make it the last save if it is to be durable."""
    if sandbox.state == State.FAILED:
        return await _save_failed_disk(context, sandbox)
    detail, stored = sandbox.operation_detail, None
    stays_paused = sandbox.operation == "suspend"
    captured = await capture(context, sandbox, stays_paused, detail.is_durable)
    if detail.is_durable:
        stored = await upload(context, sandbox, captured)
    else:  # A fork whose children stay on this host needs no upload.
        await snapshots.note_captured(context.database, captured, will_be_stored=False)
    async with context.database.transaction() as transaction:
        if not (saved := await transitions.finish_save(transaction, sandbox)):
            return None
        if stored:
            await snapshots.note_stored(transaction, sandbox, stored.result)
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
    )
    return await context.workers.capture(sandbox, request)


@dataclass(frozen=True)
class Upload:
    """A snapshot that is now in the object store."""

    result: Stored
    boot_snapshot_object: str


async def upload(context: StepContext, sandbox: SandboxRow, captured: Captured) -> Upload | None:
    """Store a captured snapshot and its volumes. Return None if the snapshot was discarded."""
    database, workers = context.database, context.workers
    boot_snapshot_object = await snapshots.note_captured(database, captured, will_be_stored=True)
    if boot_snapshot_object is None:
        return None
    await volume_saves.store_captured(database, workers, sandbox, captured)
    result = await workers.store(sandbox, captured.id, boot_snapshot_object)
    return Upload(result, boot_snapshot_object)


async def _save_failed_disk(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Store the disk that a failed sandbox left on its host. Its last save is kept too."""
    try:
        if not (captured := await _capture_failed_disk(context.workers, sandbox)):
            return await transitions.discard_left_disk(context.database, sandbox)
        if not (stored := await upload(context, sandbox, captured)):
            return None
    except UnavailableError as error:
        if error.code != Code.HOST_UNREACHABLE:
            raise
        # No VM is affected, so undoing is safe. Retrying would block a recovery from the last save.
        detail = f"The disk of sandbox {sandbox.id} is on host {sandbox.host}. {error.detail}"
        raise UnavailableError(Code.STORAGE_FAILED, detail) from error
    async with context.database.transaction() as transaction:
        if saved := await transitions.finish_disk_save(transaction, sandbox):
            await snapshots.note_stored(transaction, sandbox, stored.result)
        return saved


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
