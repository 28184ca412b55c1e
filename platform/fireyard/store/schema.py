"""Migrations: numbered SQL files that only move forward. A released file is never edited.

schema.sql shows the schema that they add up to. After adding a migration, run `scripts/schema`.
"""

from pathlib import Path

from fireyard.store.database import Database
from fireyard.store.parameters import bind

_MIGRATIONS = {
    int(path.name.partition("_")[0]): path
    for path in sorted(Path(__file__).with_name("migrations").glob("*.sql"))
}
SCHEMA_VERSION = max(_MIGRATIONS)
_MIGRATION_LOCK = 0x66_79_6D_69


async def migrate(database: Database) -> list[str]:
    """Apply the missing migrations atomically, and return their names. Safe to run concurrently."""
    async with database.connection() as connection, connection.transaction():
        await connection.execute(
            *bind("SELECT pg_advisory_xact_lock(:lock)", {"lock": _MIGRATION_LOCK})
        )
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
            await connection.execute(
                *bind("INSERT INTO schema_migrations VALUES (:number)", {"number": number})
            )
    return [path.stem for path in missing.values()]


async def is_migrated(database: Database) -> bool:
    """Return whether every migration has been applied.

    A newer schema counts, because old replicas use the new schema during an upgrade.
    """
    if await database.value("SELECT to_regclass('schema_migrations')") is None:
        return False
    query = "SELECT coalesce(max(version), 0) >= :version FROM schema_migrations"
    return bool(await database.value(query, version=SCHEMA_VERSION))
