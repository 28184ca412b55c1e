from fireyard.store.database import Database
from fireyard.store.egress.credentials import Encrypted


async def find(database: Database) -> Encrypted | None:
    sealed: Encrypted | None = await database.value("SELECT sealed FROM platform_secrets")
    return sealed


async def offer(database: Database, sealed: Encrypted) -> None:
    """Keep these, unless another replica's came first."""
    query = "INSERT INTO platform_secrets (sealed) VALUES ($1) ON CONFLICT DO NOTHING"
    await database.value(query, sealed)


async def replace(database: Database, old: Encrypted, new: Encrypted) -> bool:
    """Returns False if another rotation came first."""
    query = "UPDATE platform_secrets SET sealed = $2 WHERE sealed = $1 RETURNING true"
    return bool(await database.value(query, old, new))
