"""The life of everything in the object store: charged while in use, and removed afterwards.

To avoid deadlocks, every transaction that takes several locks takes the organisation's first.
"""

from collections.abc import Iterable

from fireyard.model.fields import Model
from fireyard.model.snapshots import PERIODIC_CHECKPOINT
from fireyard.model.storage import Kind
from fireyard.store.database import Database

_BATCH = 100
_IS_IN_USE = "EXISTS (SELECT FROM objects_in_use AS used WHERE used.id = stored_objects.id)"
_COLUMNS = """id, kind, organisation_id, bytes, is_free, manifest, prefix,
    parent_id, unused_since IS NOT NULL AS is_unused"""
# An upload or an image import is unused until it has finished, and may take an hour to begin.
_IS_REMOVABLE = """unused_since < now() - make_interval(
        secs => :seconds, hours => (bytes IS NULL AND kind IN ('disk', 'upload'))::integer
    ) AND (writable_until < now()) IS NOT FALSE
    AND NOT EXISTS (SELECT FROM stored_objects AS child WHERE child.parent_id = stored_objects.id)
"""


class StoredObject(Model):
    """A row of `stored_objects`. `schema.sql` explains the columns."""

    id: str
    kind: Kind
    organisation_id: str
    bytes: int | None
    is_free: bool
    manifest: str | None
    prefix: str | None
    parent_id: str | None
    is_unused: bool


async def add(
    database: Database, kind: Kind, organisation_id: str, ids: Iterable[str], is_free: bool = False
) -> list[StoredObject]:
    """Record objects as in use, before they are uploaded. Returns their rows.

    An id that another organisation, or another kind of object, already has is left out.
    """
    async with database.transaction() as transaction:
        await lock_organisation(transaction, organisation_id)
        return await transaction.all(
            StoredObject,
            f"""INSERT INTO stored_objects AS known (id, kind, organisation_id, is_free)
            SELECT unnest(:ids::text[]), :kind, :organisation_id, :is_free
            ON CONFLICT (id) DO UPDATE
            SET unused_since = NULL, is_free = known.is_free AND excluded.is_free
            WHERE (known.kind, known.organisation_id) = (excluded.kind, excluded.organisation_id)
            RETURNING {_COLUMNS}""",
            ids=sorted(set(ids)),
            kind=kind,
            organisation_id=organisation_id,
            is_free=is_free,
        )


async def may_be_ancestor(database: Database, object_id: str) -> bool:
    """Return False for the id of anything that a host must not store of its own accord.

    That is a snapshot that is already stored, or an object of release 0.1.0 that has no row here.
    """
    query = """SELECT NOT EXISTS (
        SELECT FROM snapshots
        WHERE id = :object_id AND (sha256 IS NOT NULL OR base_object IS NOT NULL)
        UNION ALL SELECT FROM bases WHERE object_id = :object_id
        UNION ALL SELECT FROM template_releases WHERE release ->> 'disk_sha256' = :object_id
    )"""
    return bool(await database.value(query, object_id=object_id))


async def has_any_only_in_packs(database: Database, ids: list[str]) -> bool:
    """Return whether a worker of release 0.1.0 would be unable to read one of these objects."""
    query = """SELECT EXISTS (
        SELECT FROM stored_objects WHERE id = ANY (:ids) AND manifest IS NOT NULL
            AND NOT (kind = 'disk' AND is_free) -- The base template is a whole object too.
    )"""
    return bool(await database.value(query, ids=ids))


async def add_ancestor(
    database: Database, kind: Kind, organisation_id: str, object_id: str
) -> bool:
    """Record an object that exists only for saves to share. Returns False if it already has a row.

    Nothing uses the object itself, so it lasts for the retention period after each such save.
    """
    statement = """INSERT INTO stored_objects (id, kind, organisation_id, is_free, unused_since)
        VALUES (:object_id, :kind, :organisation_id, true, now())
        ON CONFLICT DO NOTHING RETURNING true"""
    return bool(
        await database.value(
            statement, object_id=object_id, kind=kind, organisation_id=organisation_id
        )
    )


async def find(database: Database, object_id: str) -> StoredObject | None:
    """Return an object's row."""
    query = f"SELECT {_COLUMNS} FROM stored_objects WHERE id = :object_id"
    return await database.one(StoredObject, query, object_id=object_id)


async def note_uploaded(database: Database, upload: StoredObject, size: int) -> None:
    """Record the size of an upload, which charges the organisation for it."""
    async with database.transaction() as transaction:
        await lock_organisation(transaction, upload.organisation_id)
        statement = "UPDATE stored_objects SET bytes = :size WHERE id = :object_id"
        await transaction.value(statement, object_id=upload.id, size=size)


async def prolong(database: Database, object_id: str) -> None:
    """Restart the retention period of an unused object."""
    statement = """UPDATE stored_objects SET unused_since = now()
        WHERE id = :object_id AND unused_since < now() - interval '1 second'"""
    await database.value(statement, object_id=object_id)


async def note_disuse(database: Database, organisation_id: str | None = None) -> None:
    """Stop charging for objects that nothing refers to, and resume for those in use again."""
    # Each EXISTS must be a condition of its own. Inside an expression, PostgreSQL cannot make a
    # join of it, and reads the whole view again for each object.
    is_abandoned = f"unused_since IS NULL AND NOT {_IS_IN_USE}"
    # Most unused rows are discarded snapshots, which never come back into use.
    is_revived = f"unused_since IS NOT NULL AND kind NOT IN ('snapshot', 'base') AND {_IS_IN_USE}"
    query = f"""SELECT ARRAY(
        SELECT organisation_id FROM stored_objects WHERE {is_abandoned}
        UNION SELECT organisation_id FROM stored_objects WHERE {is_revived}
    )"""
    for owner in [organisation_id] if organisation_id else await database.value(query):
        async with database.transaction() as transaction:
            await lock_organisation(transaction, owner)
            for since, condition in (("NULL", is_revived), ("now()", is_abandoned)):
                await transaction.value(
                    f"""UPDATE stored_objects SET unused_since = {since}
                    WHERE organisation_id = :owner AND {condition}""",
                    owner=owner,
                )


async def charge_for_lasting_saves(database: Database, stopped_seconds: float) -> None:
    """Charge for the background saves that no later save is about to replace.

    These belong to volumes that have no writer, to sandboxes that have long been stopped, and to
    checkpoints that were made of such sandboxes.
    """
    query = f"""SELECT {_COLUMNS} FROM stored_objects WHERE is_free AND id IN (
        SELECT version FROM volumes
        WHERE NOT EXISTS (SELECT FROM attachments WHERE volume_id = volumes.id AND is_writer)
        UNION ALL SELECT unnest(id || volumes) FROM snapshots WHERE id IN (
            SELECT snapshot_id FROM checkpoints WHERE name <> '{PERIODIC_CHECKPOINT}'
            UNION ALL SELECT snapshot_id FROM sandboxes WHERE state IN ('failed', 'suspended')
                AND state_changed_at < now() - make_interval(secs => :seconds)
        )
    )"""
    for saved in await database.all(StoredObject, query, seconds=stopped_seconds):
        await add(database, saved.kind, saved.organisation_id, [saved.id])


async def list_removable(
    database: Database, older_than_seconds: float, after: str
) -> list[StoredObject]:
    """Return a batch of the objects that have been unused for long enough, in order of id."""
    return await database.all(
        StoredObject,
        f"""SELECT {_COLUMNS} FROM stored_objects WHERE {_IS_REMOVABLE} AND id > :after
        ORDER BY id LIMIT :limit""",
        seconds=older_than_seconds,
        after=after,
        limit=_BATCH,
    )


async def forget(transaction: Database, stored: StoredObject, older_than_seconds: float) -> bool:
    """Delete an object's row if it can still be removed, and return whether it could.

    The same transaction must hand whatever the row was the only record of to `packs.add`.
    """
    await lock_organisation(transaction, stored.organisation_id)
    # Only a statement that starts after this lock sees a save that has just chosen this parent.
    lock = "SELECT true FROM stored_objects WHERE id = :object_id FOR UPDATE"
    await transaction.value(lock, object_id=stored.id)
    may_be_in_use = "false" if stored.kind in ("snapshot", "base") else _IS_IN_USE
    statement = f"""WITH removed AS (
        DELETE FROM stored_objects WHERE id = :object_id AND {_IS_REMOVABLE}
            AND prefix IS NOT DISTINCT FROM :prefix AND NOT {may_be_in_use}
        RETURNING id
    ), revoked AS (
        DELETE FROM storage_grants WHERE object_id IN (SELECT id FROM removed)
    ) SELECT true FROM removed"""
    return bool(
        await transaction.value(
            statement, object_id=stored.id, prefix=stored.prefix, seconds=older_than_seconds
        )
    )


async def lock_organisation(transaction: Database, organisation_id: str) -> None:
    """Take the lock that comes before any change to what an organisation is charged."""
    query = "SELECT FROM organisations WHERE id = :organisation_id FOR NO KEY UPDATE"
    await transaction.value(f"SELECT EXISTS ({query})", organisation_id=organisation_id)
