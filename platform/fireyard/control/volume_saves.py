"""Getting what is on a sandbox's volume drives into the object store.

A volume is saved with each durable snapshot of its writer, and when that fails or is deleted.
Whatever takes the writer back to a snapshot takes the volume back with it.
"""

from collections.abc import Awaitable, Callable
from functools import partial

from fireyard.control.workers import Workers
from fireyard.model.snapshots import Captured
from fireyard.store import stored_objects, volumes
from fireyard.store.database import Database
from fireyard.store.sandbox_rows import SandboxRow


async def store_captured(
    database: Database, workers: Workers, sandbox: SandboxRow, captured: Captured
) -> None:
    store = partial(workers.store_volumes, sandbox, captured.id)
    await _store_new(database, sandbox, captured.volumes, store)


async def detach(database: Database, workers: Workers, sandbox: SandboxRow) -> None:
    """End the VM of a failed or deleted sandbox, and save the volumes that it could write."""
    versions = await workers.detach_volumes(sandbox)
    if len(versions) == len(sandbox.volumes):  # Otherwise it never had them all, and never ran.
        drives = zip(versions, sandbox.volumes, strict=True)
        written = [version for version, volume in drives if volume.is_written_back]
        await _store_new(database, sandbox, written, partial(workers.store_detached, sandbox))
        await volumes.publish(database, sandbox, versions)


async def _store_new(
    database: Database,
    sandbox: SandboxRow,
    versions: list[str],
    store: Callable[[list[str]], Awaitable[dict[str, int]]],
) -> None:
    owner = sandbox.organisation_id
    if versions and (new := await stored_objects.add(database, "volume", owner, versions)):
        await stored_objects.note_stored(database, owner, await store(new))
