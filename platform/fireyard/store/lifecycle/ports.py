"""The ports that sandboxes expose."""

from datetime import datetime

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.model.ids import new_id
from fireyard.store.database import Database


class PortRow(Model):
    """An exposed port. Its token is derived from `nonce` and the platform's seed."""

    sandbox_id: str
    port: int
    is_public: bool
    keeps_host: bool
    nonce: str
    created_at: datetime


async def expose(
    database: Database, sandbox_id: str, port: int, is_public: bool, keeps_host: bool, key_id: str
) -> PortRow | None:
    """Expose a port. Returns None at the sandbox's limit. An exposed port keeps its token."""
    return await database.one(
        PortRow,
        """INSERT INTO exposed_ports AS old (
            sandbox_id, port, is_public, keeps_host, nonce, exposed_by_key, exposed_at
        ) SELECT :sandbox_id, :port, :is_public, :keeps_host, :nonce, :key_id, now()
        WHERE (SELECT count(*) FROM exposed_ports WHERE sandbox_id = :sandbox_id AND port <> :port)
            < :most
        ON CONFLICT (sandbox_id, port) DO UPDATE SET is_public = :is_public,
            keeps_host = :keeps_host,
            exposed_by_key = CASE old.is_public
                WHEN :is_public THEN old.exposed_by_key ELSE :key_id
            END,
            exposed_at = CASE old.is_public WHEN :is_public THEN old.exposed_at ELSE now() END
        RETURNING *""",
        sandbox_id=sandbox_id,
        port=port,
        is_public=is_public,
        keeps_host=keeps_host,
        nonce=new_id(),
        key_id=key_id,
        most=limits.EXPOSED_PORTS,
    )


async def replace_token(database: Database, sandbox_id: str, port: int) -> None:
    """Give a port a new token, as if the port had been closed and exposed again."""
    await database.value(
        """UPDATE exposed_ports SET nonce = :nonce, created_at = now()
        WHERE sandbox_id = :sandbox_id AND port = :port""",
        sandbox_id=sandbox_id,
        port=port,
        nonce=new_id(),
    )


async def close(database: Database, sandbox_id: str, port: int) -> None:
    """Stop exposing a port."""
    query = "DELETE FROM exposed_ports WHERE sandbox_id = :sandbox_id AND port = :port"
    await database.value(query, sandbox_id=sandbox_id, port=port)


async def find(database: Database, sandbox_id: str, port: int) -> PortRow | None:
    """Return a port, if it is exposed."""
    query = "SELECT * FROM exposed_ports WHERE sandbox_id = :sandbox_id AND port = :port"
    return await database.one(PortRow, query, sandbox_id=sandbox_id, port=port)


async def find_organisation(database: Database, sandbox_id: str) -> str | None:
    """Return the id of the sandbox's organisation."""
    query = "SELECT organisation_id FROM sandboxes WHERE id = :sandbox_id"
    owner: str | None = await database.value(query, sandbox_id=sandbox_id)
    return owner


async def list_all(database: Database, sandbox_id: str) -> list[PortRow]:
    """Return a sandbox's exposed ports, in order."""
    query = "SELECT * FROM exposed_ports WHERE sandbox_id = :sandbox_id ORDER BY port"
    return await database.all(PortRow, query, sandbox_id=sandbox_id)
