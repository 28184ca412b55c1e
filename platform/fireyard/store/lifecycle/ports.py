from datetime import datetime

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.model.ids import new_id
from fireyard.store.database import Database


class PortRow(Model):
    sandbox_id: str
    port: int
    is_public: bool
    nonce: str
    created_at: datetime


async def expose(database: Database, sandbox_id: str, port: int, is_public: bool) -> PortRow | None:
    """Returns None if the sandbox exposes all that it may. An exposed port keeps its token."""
    return await database.one(
        PortRow,
        """INSERT INTO exposed_ports (sandbox_id, port, is_public, nonce) SELECT $1, $2, $3, $4
        WHERE (SELECT count(*) FROM exposed_ports WHERE sandbox_id = $1 AND port <> $2) < $5
        ON CONFLICT (sandbox_id, port) DO UPDATE SET is_public = $3 RETURNING *""",
        *(sandbox_id, port, is_public, new_id(), limits.EXPOSED_PORTS),
    )


async def close(database: Database, sandbox_id: str, port: int) -> None:
    query = "DELETE FROM exposed_ports WHERE sandbox_id = $1 AND port = $2"
    await database.value(query, sandbox_id, port)


async def find(database: Database, sandbox_id: str, port: int) -> PortRow | None:
    query = "SELECT * FROM exposed_ports WHERE sandbox_id = $1 AND port = $2"
    return await database.one(PortRow, query, sandbox_id, port)


async def find_organisation(database: Database, sandbox_id: str) -> str | None:
    """Return the id of the organisation whose ports these are."""
    query = "SELECT organisation_id FROM sandboxes WHERE id = $1"
    owner: str | None = await database.value(query, sandbox_id)
    return owner


async def list_all(database: Database, sandbox_id: str) -> list[PortRow]:
    query = "SELECT * FROM exposed_ports WHERE sandbox_id = $1 ORDER BY port"
    return await database.all(PortRow, query, sandbox_id)
