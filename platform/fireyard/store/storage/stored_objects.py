"""Template disks, volume versions and uploads: charged while in use, and removed afterwards.

To avoid deadlocks, every transaction that takes several locks takes the organisation's first.
"""

from collections.abc import Iterable
from typing import Literal

from fireyard.model.builds import upload_object
from fireyard.model.fields import Model
from fireyard.model.templates import disk_object
from fireyard.model.volumes import volume_object
from fireyard.store.database import Database

Kind = Literal["disk", "volume", "upload"]

_KEYS = {"disk": disk_object, "volume": volume_object, "upload": upload_object}
_BATCH = 100
_IS_IN_USE = "EXISTS (SELECT FROM objects_in_use AS used WHERE used.id = stored_objects.id)"


class StoredObject(Model):
    """An object that the database keeps track of."""

    id: str
    kind: Kind

    @property
    def key(self) -> str:
        """Return the object's key in the object store."""
        return _KEYS[self.kind](self.id)


async def add(
    database: Database, kind: Kind, organisation_id: str, ids: Iterable[str]
) -> list[str]:
    """Record objects before they are uploaded. Returns the ids that are not yet stored."""
    async with database.transaction() as transaction:
        await _lock(transaction, organisation_id)
        unstored = await transaction.value(
            """WITH added AS (
                INSERT INTO stored_objects (id, kind, organisation_id)
                SELECT unnest(:ids::text[]), :kind, :organisation_id
                ON CONFLICT (id) DO UPDATE SET unused_since = NULL RETURNING id, bytes
            ) SELECT array_agg(id) FROM added WHERE bytes IS NULL""",
            ids=sorted(set(ids)),
            kind=kind,
            organisation_id=organisation_id,
        )
    return list(unstored or [])


async def note_stored(database: Database, organisation_id: str, sizes: dict[str, int]) -> None:
    """Record the sizes of uploaded objects, which charges the organisation for them."""
    async with database.transaction() as transaction:
        await _lock(transaction, organisation_id)
        await transaction.value(
            """UPDATE stored_objects SET bytes = size
            FROM unnest(:ids::text[], :sizes::bigint[]) AS stored (object_id, size)
            WHERE id = object_id""",
            ids=list(sizes),
            sizes=list(sizes.values()),
        )


async def note_disuse(database: Database, organisation_id: str | None = None) -> None:
    """Stop charging for objects that nothing refers to, and resume for those in use again."""
    is_stale = f"(unused_since IS NULL) <> {_IS_IN_USE}"
    query = f"SELECT array_agg(DISTINCT organisation_id) FROM stored_objects WHERE {is_stale}"
    for owner in [organisation_id] if organisation_id else await database.value(query) or []:
        async with database.transaction() as transaction:
            await _lock(transaction, owner)
            await transaction.value(
                f"""UPDATE stored_objects
                SET unused_since = CASE WHEN unused_since IS NULL THEN now() END
                WHERE organisation_id = :owner AND {is_stale}""",
                owner=owner,
            )


async def list_removable(database: Database, older_than_seconds: float) -> list[StoredObject]:
    """Return some objects that have been unused for long enough.

    The order is random, so that objects that cannot be removed never block the rest. An object that
    was never stored may still be on its way, and is given an hour more.
    """
    return await database.all(
        StoredObject,
        """SELECT id, kind FROM stored_objects WHERE unused_since < now() - make_interval(
            secs => :seconds, hours => (bytes IS NULL)::integer
        ) ORDER BY random() LIMIT :limit""",
        seconds=older_than_seconds,
        limit=_BATCH,
    )


async def forget_if_unused(database: Database, object_id: str) -> bool:
    """Delete an object's row if the object is still unused, and return whether it was.

    Call this in a transaction that then removes the object, so that a new user of the object waits.
    """
    statement = f"""DELETE FROM stored_objects
        WHERE id = :object_id AND unused_since IS NOT NULL AND NOT {_IS_IN_USE} RETURNING true"""
    return bool(await database.value(statement, object_id=object_id))


async def _lock(database: Database, organisation_id: str) -> None:
    query = "SELECT FROM organisations WHERE id = :organisation_id FOR NO KEY UPDATE"
    await database.value(f"SELECT EXISTS ({query})", organisation_id=organisation_id)
