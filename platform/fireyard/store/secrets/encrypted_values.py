"""Re-encrypting the values that are each bound to the id of their row."""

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
    """An encrypted value, and the id of its row."""

    id: str
    sealed: Encrypted


async def list_after(
    database: Database, table: str, after: str, limit: int
) -> list[EncryptedValue]:
    """Return a page of the encrypted values in one of the tables in `COLUMNS`."""
    column = COLUMNS[table]
    query = f"""SELECT id, {column} AS sealed FROM {table}
        WHERE {column} IS NOT NULL AND id > :after ORDER BY id LIMIT :limit"""
    return await database.all(EncryptedValue, query, after=after, limit=limit)


async def replace(database: Database, table: str, value: EncryptedValue, new: Encrypted) -> None:
    """Replace a value, unless its owner has changed or erased it since it was read."""
    column = COLUMNS[table]
    query = f"UPDATE {table} SET {column} = :new WHERE id = :id AND {column} = :old"
    await database.value(query, id=value.id, old=value.sealed, new=new)
