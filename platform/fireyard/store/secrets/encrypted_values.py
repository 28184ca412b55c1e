"""The encrypted values that are each bound to the id of their row."""

from fireyard.model.fields import Model
from fireyard.store.database import Database
from fireyard.store.egress.credentials import Encrypted

COLUMNS = {
    "fingerprint_key": "sealed",
    "credentials": "sealed",
    "e2b_secrets": "sealed",
    "builds": "sealed_logins",
    "sealed_link_authority": "sealed",
}


class EncryptedValue(Model):
    id: str
    sealed: Encrypted


async def list_after(
    database: Database, table: str, after: str, limit: int
) -> list[EncryptedValue]:
    column = COLUMNS[table]
    query = f"""SELECT id, {column} AS sealed FROM {table}
        WHERE {column} IS NOT NULL AND id > $1 ORDER BY id LIMIT $2"""
    return await database.all(EncryptedValue, query, after, limit)


async def replace(database: Database, table: str, value: EncryptedValue, sealed: Encrypted) -> None:
    """Unless its owner has changed or erased it since it was read."""
    column = COLUMNS[table]
    query = f"UPDATE {table} SET {column} = $3 WHERE id = $1 AND {column} = $2"
    await database.value(query, value.id, value.sealed, sealed)
