"""Which API keys have been issued an access token for which sandboxes."""

from fireyard.model.fields import Model
from fireyard.store.database import Database


class _IssuedToken(Model):
    sandbox_id: str
    key_id: str


async def note_issued(database: Database, sandbox_id: str, key_id: str) -> None:
    """Record that a key has just been issued a token for a sandbox."""
    await database.value(
        """INSERT INTO e2b_tokens VALUES (:sandbox_id, :key_id)
        ON CONFLICT (sandbox_id, key_id) DO UPDATE SET issued_at = now()""",
        sandbox_id=sandbox_id,
        key_id=key_id,
    )


async def list_latest(
    database: Database, sandbox_id: str | None, limit: int
) -> list[tuple[str, str]]:
    """Return the newest pairs of a sandbox id and a key id, for one sandbox or for all."""
    condition = "sandbox_id = :sandbox_id" if sandbox_id else ":sandbox_id::text IS NULL"
    query = f"SELECT * FROM e2b_tokens WHERE {condition} ORDER BY issued_at DESC LIMIT :limit"
    tokens = await database.all(_IssuedToken, query, sandbox_id=sandbox_id, limit=limit)
    return [(token.sandbox_id, token.key_id) for token in tokens]


async def purge(database: Database) -> None:
    """Delete the records of deleted sandboxes."""
    await database.value(
        """DELETE FROM e2b_tokens USING sandboxes
        WHERE sandboxes.id = sandbox_id AND state = 'deleted'"""
    )
