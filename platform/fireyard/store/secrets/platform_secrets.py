"""The one encrypted record that holds the egress CA and the platform's seed."""

from fireyard.store.database import Database
from fireyard.store.egress.credentials import Encrypted


async def find(database: Database) -> Encrypted | None:
    """Return the encrypted secrets, or None before the first replica has stored them."""
    encrypted: Encrypted | None = await database.value("SELECT sealed FROM platform_secrets")
    return encrypted


async def offer(database: Database, encrypted: Encrypted) -> None:
    """Store the first secrets, unless another replica has stored its own."""
    query = "INSERT INTO platform_secrets (sealed) VALUES (:encrypted) ON CONFLICT DO NOTHING"
    await database.value(query, encrypted=encrypted)


async def replace(database: Database, old: Encrypted, new: Encrypted) -> bool:
    """Replace the secrets. Returns False if another rotation came first."""
    query = "UPDATE platform_secrets SET sealed = :new WHERE sealed = :old RETURNING true"
    return bool(await database.value(query, old=old, new=new))
