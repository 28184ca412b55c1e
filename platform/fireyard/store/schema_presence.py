"""Tells a new, empty database from a database that a platform has used."""

from fireyard.store.database import Database


async def has_any_schema(database: Database) -> bool:
    """Return whether any release of Fireyard has migrated the database."""
    return await database.value("SELECT to_regclass('schema_migrations')") is not None
