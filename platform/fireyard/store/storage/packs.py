"""Packs, and the saves that write them. A trigger counts each pack's uses."""

from collections.abc import Collection, Mapping

from fireyard.model.fields import Model
from fireyard.model.storage import LINK_SECONDS
from fireyard.store.database import Database
from fireyard.store.storage.stored_objects import StoredObject

_BATCH = 200
_IS_USED = "EXISTS (SELECT FROM pack_uses WHERE pack_id = packs.id)"


class PackRow(Model):
    """A pack or a manifest in the object store."""

    id: int
    key: str
    bytes: int
    tag: str
    is_damaged: bool


async def begin_save(
    database: Database, object_id: str, parent_id: str | None, new_prefix: str
) -> str | None:
    """Open a prefix for the object, unless one is open. Returns the open prefix.

    The parent, if it still exists, is kept until the save is finished.
    """
    prefix: str | None = await database.value(
        """UPDATE stored_objects SET prefix = coalesce(prefix, :new_prefix),
            writable_until = now() + make_interval(secs => :seconds),
            parent_id = (SELECT id FROM stored_objects WHERE id = :parent_id FOR KEY SHARE)
        WHERE id = :object_id RETURNING prefix""",
        object_id=object_id,
        parent_id=parent_id,
        new_prefix=new_prefix,
        seconds=LINK_SECONDS,
    )
    return prefix


async def continue_save(database: Database, object_id: str) -> str | None:
    """Record that a new link to the object's open prefix exists, and return that prefix."""
    prefix: str | None = await database.value(
        """UPDATE stored_objects SET writable_until = now() + make_interval(secs => :seconds)
        WHERE id = :object_id AND prefix IS NOT NULL RETURNING prefix""",
        object_id=object_id,
        seconds=LINK_SECONDS,
    )
    return prefix


async def close_prefix(transaction: Database, stored: StoredObject) -> bool:
    """End the save that the row shows. Returns False if another request has ended that save."""
    statement = """UPDATE stored_objects SET prefix = NULL, parent_id = NULL, writable_until = NULL
        WHERE id = :object_id AND prefix = :prefix RETURNING true"""
    return bool(await transaction.value(statement, object_id=stored.id, prefix=stored.prefix))


async def add(
    transaction: Database, versions: Mapping[str, tuple[int, str]], payer_id: str | None
) -> None:
    """Record packs, with their sizes and tags. Those that no object takes up will be deleted."""
    await transaction.value(
        """INSERT INTO packs (key, bytes, tag, payer_id)
        SELECT *, :payer_id::text FROM unnest(:keys::text[], :sizes::bigint[], :tags::text[])
        ON CONFLICT DO NOTHING""",
        keys=list(versions),
        sizes=[size for size, _ in versions.values()],
        tags=[tag for _, tag in versions.values()],
        payer_id=payer_id,
    )


async def set_manifest(
    transaction: Database, stored: StoredObject, manifest: str, keys: Collection[str]
) -> None:
    """Make these packs the object's content, which charges its organisation for them.

    A repaired object also keeps the intact packs that it had, for the sake of database backups.
    """
    await transaction.value(
        """UPDATE stored_objects SET manifest = :manifest,
            unused_since = CASE WHEN unused_since IS NOT NULL THEN now() END,
            (packs, bytes) = (
                SELECT array_agg(id),
                    coalesce(sum(bytes) FILTER (WHERE payer_id = organisation_id), 0)
                FROM (
                    SELECT * FROM packs WHERE key = ANY (:keys)
                    UNION SELECT * FROM packs
                    WHERE id = ANY (stored_objects.packs) AND NOT is_damaged
                ) AS used
            )
        WHERE id = :object_id""",
        object_id=stored.id,
        manifest=manifest,
        keys=list(keys),
    )


async def list_of(database: Database, object_id: str | None) -> list[PackRow]:
    """Return an object's manifest and packs."""
    query = """SELECT packs.* FROM stored_objects JOIN packs ON packs.id = ANY (packs)
        WHERE stored_objects.id = :object_id"""
    return await database.all(PackRow, query, object_id=object_id)


async def list_keys_among(database: Database, object_id: str, keys: list[str]) -> list[str]:
    """Return those of the keys that are the object's packs."""
    query = """SELECT array_agg(key) FROM packs WHERE key = ANY (:keys)
        AND id IN (SELECT unnest(packs) FROM stored_objects WHERE id = :object_id)"""
    return list(await database.value(query, object_id=object_id, keys=keys) or [])


async def note_checked(database: Database, pack: PackRow, intact_tag: str | None) -> bool:
    """Record that a pack is intact at this tag, or else damaged. Returns whether it is needed."""
    statement = f"""UPDATE packs
        SET is_damaged = :intact_tag::text IS NULL, tag = coalesce(:intact_tag, tag)
        WHERE id = :pack_id RETURNING {_IS_USED}"""
    return bool(await database.value(statement, pack_id=pack.id, intact_tag=intact_tag))


async def list_used(database: Database, after_key: str, limit: int) -> list[PackRow]:
    """Return a page of the packs that some object has, in order of key."""
    query = f"SELECT * FROM packs WHERE key > :after AND {_IS_USED} ORDER BY key LIMIT :limit"
    return await database.all(PackRow, query, after=after_key, limit=limit)


async def list_unused(database: Database, after_id: int) -> list[PackRow]:
    """Return a batch of the packs that no object has. Such a pack is never used again."""
    query = f"SELECT * FROM packs WHERE id > :after AND NOT {_IS_USED} ORDER BY id LIMIT :limit"
    return await database.all(PackRow, query, after=after_id, limit=_BATCH)


async def forget(database: Database, ids: list[int]) -> None:
    """Delete the rows of packs that have been removed from the object store."""
    await database.value("DELETE FROM packs WHERE id = ANY (:ids)", ids=ids)
