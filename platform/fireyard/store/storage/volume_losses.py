"""Recording that the volumes which a sandbox writes may lack its latest writes."""

from fireyard.model.hosts import LostVolume
from fireyard.store.database import Database
from fireyard.store.lifecycle import events
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


async def record(database: Database, sandbox_id: str, cause: str) -> None:
    """Set the sandbox's `volume_loss` and add an event, unless that cause is already set."""
    async with database.transaction() as transaction:
        statement = """UPDATE sandboxes SET volume_loss = :cause
            WHERE id = :sandbox_id AND volume_loss IS DISTINCT FROM :cause RETURNING true"""
        if await transaction.value(statement, sandbox_id=sandbox_id, cause=cause):
            await events.add(transaction, sandbox_id, "volume_data_lost", cause)


async def clear(database: Database, sandbox: SandboxRow) -> None:
    """Clear `volume_loss` after a complete save, unless the sandbox has changed since."""
    if sandbox.volume_loss:
        statement = """UPDATE sandboxes SET volume_loss = NULL
            WHERE id = :sandbox_id AND sequence = :sequence"""
        await database.value(statement, sandbox_id=sandbox.id, sequence=sandbox.sequence)


async def list_unsaved_on(database: Database, host: str) -> list[LostVolume]:
    """Return the volumes whose latest writes may exist only on this host. Locks their writers."""
    return await database.all(
        LostVolume,
        """SELECT organisation.name AS organisation, project.name AS project, volume.name,
            sandbox.id AS writer, volume.saved_at
        FROM sandboxes AS sandbox
        JOIN attachments ON sandbox_id = sandbox.id AND is_writer
        JOIN volumes AS volume ON volume.id = volume_id
        JOIN projects AS project ON project.id = volume.project_id
        JOIN organisations AS organisation ON organisation.id = volume.organisation_id
        WHERE host = :host AND holds_host AND state NOT IN ('creating', 'suspended')
        ORDER BY sandbox.id, slot FOR NO KEY UPDATE OF sandbox""",
        host=host,
    )
