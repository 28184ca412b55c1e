"""Which keys have been given a token for which sandboxes."""

from fireyard.store.database import Database


async def note_issued(database: Database, sandbox_id: str, key_id: str) -> None:
    await database.value(
        """INSERT INTO e2b_tokens VALUES ($1, $2)
        ON CONFLICT (sandbox_id, key_id) DO UPDATE SET issued_at = now()""",
        *(sandbox_id, key_id),
    )


async def list_latest(
    database: Database, sandbox_id: str | None, limit: int
) -> list[tuple[str, str]]:
    """Pairs of a sandbox and a key: of one sandbox, or of all."""
    of_one = "sandbox_id = $1" if sandbox_id else "$1::text IS NULL"
    async with database.connection() as connection:
        rows = await connection.fetch(
            f"SELECT sandbox_id, key_id FROM e2b_tokens WHERE {of_one} "
            "ORDER BY issued_at DESC LIMIT $2",
            *(sandbox_id, limit),
        )
    return [(row[0], row[1]) for row in rows]


async def purge(database: Database) -> None:
    await database.value(
        """DELETE FROM e2b_tokens USING sandboxes
        WHERE sandboxes.id = sandbox_id AND state = 'deleted'"""
    )
