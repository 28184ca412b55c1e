"""Finding the failed sandboxes whose only disk is on a host."""

from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import ROWS, SandboxRow


async def list_unstored(database: Database, host: str) -> list[SandboxRow]:
    """Return the host's failed sandboxes whose disk is not in the object store, oldest first."""
    query = f"""{ROWS} WHERE sandbox.host = :host AND sandbox.left_disk AND sandbox.state = 'failed'
        AND sandbox.disk_snapshot_id IS NULL ORDER BY sandbox.state_changed_at"""
    return await database.all(SandboxRow, query, host=host)
