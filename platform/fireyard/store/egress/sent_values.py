"""Encrypted fingerprints of the credential values that have been sent to hosts."""

from dataclasses import dataclass

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.store.database import Database
from fireyard.store.egress.credentials import Encrypted

KEY_ID = "fingerprint-key"
RETIRED_DAYS = 30


@dataclass(frozen=True)
class NewSentValue:
    """The encrypted fingerprint of a value that is about to be sent to `hosts`."""

    id: str
    owner_id: str
    credential_id: str
    hosts: list[str]
    encrypted: bytes


class SentValueRow(Model):
    """An encrypted fingerprint, with the number that is its cursor."""

    number: int
    encrypted: bytes


async def find_key(database: Database) -> Encrypted | None:
    """Return the key that encrypts fingerprints, itself encrypted by the master key."""
    encrypted: Encrypted | None = await database.value("SELECT sealed FROM fingerprint_key")
    return encrypted


async def offer_key(database: Database, encrypted: Encrypted) -> None:
    """Store the key, unless another replica has stored one."""
    query = "INSERT INTO fingerprint_key VALUES (:id, :encrypted) ON CONFLICT DO NOTHING"
    await database.value(query, id=KEY_ID, encrypted=encrypted)


async def note_use(database: Database, value_id: str, credential_id: str) -> bool:
    """Record that a value is being sent again. Returns whether gateways already mask it."""
    query = """WITH touched AS (
        UPDATE sent_values SET last_sent_at = now(), credential_id = :credential_id
        WHERE id = :value_id AND last_sent_at < now() - interval '1 minute'
    ) SELECT is_announced FROM sent_values WHERE id = :value_id"""
    return bool(await database.value(query, value_id=value_id, credential_id=credential_id))


async def add(database: Database, organisation_id: str, value: NewSentValue) -> None:
    """Add a value, unless it is known.

    The lock lasts until the commit. So a reader that has seen a number has seen every lower number
    of that organisation, and can use the number as a cursor.
    """
    await database.value(
        """WITH turn AS MATERIALIZED (SELECT pg_advisory_xact_lock(hashtextextended(:lock_name, 0)))
        INSERT INTO sent_values (id, owner_id, credential_id, hosts, encrypted)
        SELECT :id, :owner_id, :credential_id, :hosts, :encrypted FROM turn
        ON CONFLICT DO NOTHING""",
        id=value.id,
        owner_id=value.owner_id,
        credential_id=value.credential_id,
        hosts=value.hosts,
        encrypted=value.encrypted,
        lock_name=f"sent values of {organisation_id}",
    )


async def mark_announced(database: Database, value_id: str) -> None:
    """Record that every gateway now masks the value, so that it may be sent."""
    await database.value(
        "UPDATE sent_values SET is_announced = true WHERE id = :value_id", value_id=value_id
    )


async def list_after(
    database: Database, owner_ids: list[str], after: int, limit: int
) -> list[SentValueRow]:
    """Return a page of these owners' fingerprints, oldest first."""
    query = """SELECT number, encrypted FROM sent_values
        WHERE owner_id = ANY (:owner_ids) AND number > :after
        ORDER BY number LIMIT :limit"""
    return await database.all(SentValueRow, query, owner_ids=owner_ids, after=after, limit=limit)


async def list_hosts(database: Database, owner_ids: list[str], limit: int) -> list[str]:
    """Return the hosts that these owners' values have been sent to."""
    query = """SELECT ARRAY(
        SELECT DISTINCT unnest(hosts) FROM sent_values WHERE owner_id = ANY (:owner_ids)
        ORDER BY 1 LIMIT :limit
    )"""
    hosts: list[str] = await database.value(query, owner_ids=owner_ids, limit=limit)
    return hosts


async def purge_retired(database: Database) -> None:
    """Delete rotated and revoked values that are old, or past their owner's limit."""
    await database.value(
        """WITH ranked AS (
            SELECT sent.id, sent.owner_id, sent.last_sent_at,
                credential.id IS NOT NULL AND row_number() OVER (
                    PARTITION BY credential_id ORDER BY last_sent_at DESC, number DESC
                ) = 1 AS is_current
            FROM sent_values AS sent
            LEFT JOIN credentials AS credential
                ON credential.id = credential_id AND credential.revoked_at IS NULL
        ), retired AS (
            SELECT id, last_sent_at,
                row_number() OVER (PARTITION BY owner_id ORDER BY last_sent_at DESC) AS place
            FROM ranked WHERE NOT is_current
        ) DELETE FROM sent_values USING retired
        WHERE sent_values.id = retired.id AND sent_values.last_sent_at = retired.last_sent_at
            AND (place > :most OR retired.last_sent_at < now() - make_interval(days => :days))""",
        most=limits.RETIRED_VALUES,
        days=RETIRED_DAYS,
    )
