"""The CA of the link between control and its workers.

Release 0.1.0 keeps the CA unencrypted in the table `link_authority`. A row there is the current
CA, until control has encrypted it and deleted the row.
"""

from fireyard.model.fields import Model
from fireyard.store.database import Database
from fireyard.store.egress.credentials import Encrypted
from fireyard.store.secrets import rotations

ROW_ID = "link-authority"

_REPLACING = "ON CONFLICT (id) DO UPDATE SET certificate = $2, sealed = $3"


class EncryptedCa(Model):
    certificate: str
    sealed: Encrypted


class UnencryptedCa(Model):
    certificate: str
    private_key: str


async def find(database: Database) -> EncryptedCa | None:
    return await database.one(EncryptedCa, "SELECT * FROM sealed_link_authority")


async def offer(database: Database, authority: EncryptedCa) -> None:
    """Store the first CA, unless another replica's came first."""
    statement = "INSERT INTO sealed_link_authority VALUES ($1, $2, $3) ON CONFLICT DO NOTHING"
    await database.value(statement, ROW_ID, authority.certificate, authority.sealed)


async def replace(database: Database, authority: EncryptedCa) -> None:
    """Store a new CA, and record the rotation."""
    statement = f"INSERT INTO sealed_link_authority VALUES ($1, $2, $3) {_REPLACING}"
    async with database.transaction() as together:
        await together.value("DELETE FROM link_authority")
        await together.value(statement, ROW_ID, authority.certificate, authority.sealed)
        await rotations.note(together, "link-authority")


async def find_plain(database: Database) -> UnencryptedCa | None:
    return await database.one(UnencryptedCa, "SELECT * FROM link_authority")


async def store_plain_as(database: Database, authority: EncryptedCa) -> None:
    """Store the encrypted copy of the unencrypted CA, unless that CA has been replaced."""
    await database.value(
        f"""INSERT INTO sealed_link_authority
        SELECT $1, $2, $3 FROM link_authority WHERE certificate = $2 FOR UPDATE {_REPLACING}""",
        *(ROW_ID, authority.certificate, authority.sealed),
    )


async def erase_plain(database: Database) -> None:
    """Delete the unencrypted CA, if it has an encrypted copy."""
    await database.value(
        """DELETE FROM link_authority
        WHERE certificate = (SELECT certificate FROM sealed_link_authority)"""
    )
    # Autovacuum would never visit so small a table, and the row would stay in its file.
    await database.value("VACUUM link_authority")
