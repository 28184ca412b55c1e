"""The encrypted values that are each bound to the id of their row."""

from fireyard.model.fields import Reply
from fireyard.store.credentials import Sealed
from fireyard.store.database import Database

COLUMNS = {
    "fingerprint_key": "sealed",
    "credentials": "sealed",
    "e2b_secrets": "sealed",
    "builds": "sealed_logins",
    "sealed_link_authority": "sealed",
}


class SealedValue(Reply):
    id: str
    sealed: Sealed


async def list_after(database: Database, table: str, after: str, limit: int) -> list[SealedValue]:
    column = COLUMNS[table]
    query = f"""SELECT id, {column} AS sealed FROM {table}
        WHERE {column} IS NOT NULL AND id > $1 ORDER BY id LIMIT $2"""
    return await database.all(SealedValue, query, after, limit)


async def replace(database: Database, table: str, value: SealedValue, sealed: Sealed) -> None:
    """Unless its owner has changed or erased it since it was read."""
    column = COLUMNS[table]
    query = f"UPDATE {table} SET {column} = $3 WHERE id = $1 AND {column} = $2"
    await database.value(query, value.id, value.sealed, sealed)
