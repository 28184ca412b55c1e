"""Migrations: numbered SQL files that only move forward. A released file is never edited."""

from pathlib import Path

from fireyard.store.database import Database

_MIGRATIONS = {
    int(path.name.partition("_")[0]): path
    for path in sorted(Path(__file__).with_name("migrations").glob("*.sql"))
}
SCHEMA_VERSION = max(_MIGRATIONS)
_MIGRATION_LOCK = 0x66_79_6D_69


async def migrate(database: Database) -> list[str]:
    """Apply what is missing, all or nothing, and return its names. Safe to run concurrently."""
    async with database.connection() as connection, connection.transaction():
        await connection.execute("SELECT pg_advisory_xact_lock($1)", _MIGRATION_LOCK)
        await connection.execute(
            """CREATE TABLE IF NOT EXISTS schema_migrations (
                version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now()
            )"""
        )
        applied = {
            row[0] for row in await connection.fetch("SELECT version FROM schema_migrations")
        }
        missing = {number: path for number, path in _MIGRATIONS.items() if number not in applied}
        for number, path in missing.items():
            await connection.execute(path.read_text())
            await connection.execute("INSERT INTO schema_migrations VALUES ($1)", number)
    return [path.stem for path in missing.values()]


async def is_migrated(database: Database) -> bool:
    """A newer schema counts: during an upgrade, old replicas serve from the new one."""
    if await database.value("SELECT to_regclass('schema_migrations')") is None:
        return False
    query = "SELECT coalesce(max(version), 0) >= $1 FROM schema_migrations"
    return bool(await database.value(query, SCHEMA_VERSION))
