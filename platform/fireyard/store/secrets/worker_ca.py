"""The worker CA, which secures the connections between control and its workers.

Release 0.1.0 keeps the CA unencrypted in the table `link_authority`. A row there is the current
CA, until control has encrypted the CA and deleted the row.
"""

from fireyard.model.fields import Model
from fireyard.store.database import Database
from fireyard.store.egress.credentials import Encrypted
from fireyard.store.secrets import rotations

ROW_ID = "link-authority"

_REPLACING = "ON CONFLICT (id) DO UPDATE SET certificate = :certificate, sealed = :encrypted"


class EncryptedCa(Model):
    """The CA's certificate, and its encrypted private key."""

    certificate: str
    sealed: Encrypted


class UnencryptedCa(Model):
    """The CA as release 0.1.0 stores it."""

    certificate: str
    private_key: str


async def find(database: Database) -> EncryptedCa | None:
    """Return the encrypted CA, if one has been stored."""
    return await database.one(EncryptedCa, "SELECT * FROM sealed_link_authority")


async def offer(database: Database, ca: EncryptedCa) -> None:
    """Store the first CA, unless another replica's came first."""
    statement = """INSERT INTO sealed_link_authority VALUES (:id, :certificate, :encrypted)
        ON CONFLICT DO NOTHING"""
    await database.value(statement, id=ROW_ID, certificate=ca.certificate, encrypted=ca.sealed)


async def replace(database: Database, ca: EncryptedCa) -> None:
    """Store a new CA, and record the rotation."""
    statement = (
        f"INSERT INTO sealed_link_authority VALUES (:id, :certificate, :encrypted) {_REPLACING}"
    )
    async with database.transaction() as transaction:
        await transaction.value("DELETE FROM link_authority")
        await transaction.value(
            statement, id=ROW_ID, certificate=ca.certificate, encrypted=ca.sealed
        )
        await rotations.note(transaction, "link-authority")


async def find_plain(database: Database) -> UnencryptedCa | None:
    """Return the unencrypted CA, if it is still stored."""
    return await database.one(UnencryptedCa, "SELECT * FROM link_authority")


async def store_encrypted_copy(database: Database, ca: EncryptedCa) -> None:
    """Store the encrypted copy of the unencrypted CA, unless that CA has been replaced."""
    await database.value(
        f"""INSERT INTO sealed_link_authority
        SELECT :id, :certificate, :encrypted FROM link_authority WHERE certificate = :certificate
        FOR UPDATE {_REPLACING}""",
        id=ROW_ID,
        certificate=ca.certificate,
        encrypted=ca.sealed,
    )


async def erase_plain(database: Database) -> None:
    """Delete the unencrypted CA, if it has an encrypted copy."""
    await database.value(
        """DELETE FROM link_authority
        WHERE certificate = (SELECT certificate FROM sealed_link_authority)"""
    )
    # Autovacuum would never visit so small a table, and the row would stay in its file.
    await database.value("VACUUM link_authority")
