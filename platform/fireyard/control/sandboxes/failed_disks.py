"""Storing the disks that a failed sandbox left on its host, so that any host can boot them.

This is a `save` operation on a failed sandbox. It happens when the sandbox is resumed `from_disk`,
and before its host is drained. The sandbox stays failed and keeps its last durable point, so a
disk that does not boot costs nothing.
"""

from fireyard.control.sandboxes.steps import volume_saves
from fireyard.control.workers.client import Workers
from fireyard.model.errors import Code, FireyardError, UnavailableError
from fireyard.model.snapshots import Captured, CaptureLeftDisk
from fireyard.store.database import Database
from fireyard.store.leadership import require_no_replica_older_than
from fireyard.store.lifecycle import failed_disks, transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import snapshots

_KNOWN_SINCE_SCHEMA = 15
_AT_ONCE_PER_HOST = 4


def describe_ways_back(sandbox: SandboxRow) -> str:
    """Return the commands that would bring a failed sandbox back, or an empty string."""
    resume, ways = f"fireyard sandbox resume {sandbox.id}", []
    if sandbox.left_disk or sandbox.disk_snapshot_id or sandbox.operation == "stop":
        ways.append(f"Run `{resume} --from-disk` to boot its disk as it was left.")
    if sandbox.saved_at:
        ways.append(
            f"Run `{resume} --recover` to go back to {sandbox.saved_at:%F %T} UTC and lose later "
            "changes."
        )
    return " ".join(ways)


async def begin(database: Database, sandbox: SandboxRow) -> SandboxRow | None:
    """Record the operation. It rescues data, so the storage quota does not prevent it."""
    await require_no_replica_older_than(database, _KNOWN_SINCE_SCHEMA, "failed sandboxes' disks")
    async with database.transaction() as together:
        snapshot_id = await snapshots.add(together, sandbox)
        begun = await transitions.begin_disk_save(together, sandbox, snapshot_id)
        if begun is None:
            await snapshots.forget(together, snapshot_id)
        return begun


async def begin_for_drain(database: Database, host: str) -> list[SandboxRow]:
    """Begin to store a few of the host's disks. Return all that are not stored yet."""
    unstored = await failed_disks.list_unstored(database, host)
    turns = _AT_ONCE_PER_HOST - sum(sandbox.operation == "save" for sandbox in unstored)
    for place, sandbox in enumerate(unstored):
        if turns > 0 and sandbox.operation is None and sandbox.may_save:
            unstored[place] = await begin(database, sandbox) or sandbox
            turns -= 1
    return unstored


async def carry_out(database: Database, workers: Workers, sandbox: SandboxRow) -> SandboxRow | None:
    try:
        return await _store(database, workers, sandbox)
    except UnavailableError as error:
        if error.code != Code.HOST_UNREACHABLE:
            raise
        # No VM is affected, so the operation can be undone. It must not hold up a recovery.
        detail = f"The disk of sandbox {sandbox.id} is on host {sandbox.host}. {error.detail}"
        raise UnavailableError(Code.STORAGE_FAILED, detail) from error


async def _store(database: Database, workers: Workers, sandbox: SandboxRow) -> SandboxRow | None:
    captured = await _capture(workers, sandbox)
    if captured is None:
        return await transitions.discard_left_disk(database, sandbox)
    base_object = await snapshots.note_captured(database, captured, will_be_stored=True)
    if base_object is None:
        return None
    await volume_saves.store_captured(database, workers, sandbox, captured)
    stored = await workers.store(sandbox, captured.id, base_object)
    async with database.transaction() as together:
        if saved := await transitions.finish_disk_save(together, sandbox):
            await snapshots.note_stored(together, sandbox, stored)
        return saved


async def _capture(workers: Workers, sandbox: SandboxRow) -> Captured | None:
    """Return None if the host has no disk, or only the disk of a start that never finished."""
    order = CaptureLeftDisk(snapshot_id=str(sandbox.pending_snapshot_id), size=sandbox.size)
    try:
        captured = await workers.capture_left_disk(sandbox, order)
    except FireyardError as error:
        if error.code == Code.SANDBOX_FAILED:
            return None
        raise
    return captured if len(captured.volumes) == len(sandbox.volumes) else None
