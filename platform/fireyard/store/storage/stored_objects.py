"""Templates' disks, volumes' versions and uploads: charged while in use, and removed afterwards.

Like all else that takes several locks, these take the organisation's first.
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
_PER_ROUND = 100
_IS_IN_USE = "EXISTS (SELECT FROM objects_in_use AS used WHERE used.id = stored_objects.id)"


class StoredObject(Model):
    id: str
    kind: Kind

    @property
    def key(self) -> str:
        return _KEYS[self.kind](self.id)


async def add(
    database: Database, kind: Kind, organisation_id: str, ids: Iterable[str]
) -> list[str]:
    """Returns those that have yet to be stored."""
    async with database.transaction() as together:
        await _lock(together, organisation_id)
        unstored = await together.value(
            """WITH added AS (
                INSERT INTO stored_objects (id, kind, organisation_id)
                SELECT unnest($1::text[]), $2, $3
                ON CONFLICT (id) DO UPDATE SET unused_since = NULL RETURNING id, bytes
            ) SELECT array_agg(id) FROM added WHERE bytes IS NULL""",
            *(sorted(set(ids)), kind, organisation_id),
        )
    return list(unstored or [])


async def note_stored(database: Database, organisation_id: str, sizes: dict[str, int]) -> None:
    async with database.transaction() as together:
        await _lock(together, organisation_id)
        await together.value(
            """UPDATE stored_objects SET bytes = size
            FROM unnest($1::text[], $2::bigint[]) AS stored (object_id, size)
            WHERE id = object_id""",
            *(list(sizes), list(sizes.values())),
        )


async def note_disuse(database: Database, organisation_id: str | None = None) -> None:
    """Stop charging for what nothing refers to, and begin again for what something now does."""
    is_misjudged = f"(unused_since IS NULL) <> {_IS_IN_USE}"
    query = f"SELECT array_agg(DISTINCT organisation_id) FROM stored_objects WHERE {is_misjudged}"
    for owner in [organisation_id] if organisation_id else await database.value(query) or []:
        async with database.transaction() as together:
            await _lock(together, owner)
            await together.value(
                f"""UPDATE stored_objects
                SET unused_since = CASE WHEN unused_since IS NULL THEN now() END
                WHERE organisation_id = $1 AND {is_misjudged}""",
                owner,
            )


async def list_removable(database: Database, older_than_seconds: float) -> list[StoredObject]:
    """Return some objects that have been unused for long enough.

    The order is random, so that objects that cannot be removed never block the rest. An object that
    was never stored may still be on its way, and is given an hour more.
    """
    return await database.all(
        StoredObject,
        """SELECT id, kind FROM stored_objects WHERE unused_since < now() - make_interval(
            secs => $1, hours => (bytes IS NULL)::integer
        ) ORDER BY random() LIMIT $2""",
        *(older_than_seconds, _PER_ROUND),
    )


async def forget_if_unused(database: Database, object_id: str) -> bool:
    """In a transaction, which then removes the object. Whoever wants it again waits for that."""
    statement = f"""DELETE FROM stored_objects
        WHERE id = $1 AND unused_since IS NOT NULL AND NOT {_IS_IN_USE} RETURNING true"""
    return bool(await database.value(statement, object_id))


async def _lock(database: Database, organisation_id: str) -> None:
    query = "SELECT FROM organisations WHERE id = $1 FOR NO KEY UPDATE"
    await database.value(f"SELECT EXISTS ({query})", organisation_id)
