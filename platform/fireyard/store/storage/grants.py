"""What each host may read from, and write to, the object store."""

from collections.abc import Iterable

from fireyard.model.fields import Model
from fireyard.store.database import Database

GRANT_SECONDS = 3600
"""How long a grant lasts after it was given or last used."""

_IS_SHARED_DISK = """EXISTS (
    SELECT FROM template_tags JOIN template_releases ON id = release_id
    WHERE release ->> 'disk_sha256' = :object_id
)"""


class Grant(Model):
    """A host's access to one object."""

    may_write: bool
    has_expired: bool


async def give(database: Database, host: str, ids: Iterable[str], may_write: bool = False) -> None:
    """Let a host read these objects. With `may_write`, it may also store or repair them."""
    await database.value(
        """INSERT INTO storage_grants AS given
        SELECT unnest(:ids::text[]), :host, :may_write, now() + make_interval(secs => :seconds)
        ON CONFLICT (object_id, host) DO UPDATE SET expires_at = excluded.expires_at,
            may_write = excluded.may_write OR given.may_write AND given.expires_at > now()""",
        ids=sorted(set(ids)),
        host=host,
        may_write=may_write,
        seconds=GRANT_SECONDS,
    )


async def use(database: Database, host: str, object_id: str) -> Grant | None:
    """Return the host's grant, and extend a grant that has not expired.

    Every host may read the disk of a shared template.
    """
    return await database.one(
        Grant,
        f"""WITH given AS (
            UPDATE storage_grants SET expires_at = CASE WHEN expires_at > now()
                THEN now() + make_interval(secs => :seconds) ELSE expires_at END
            WHERE object_id = :object_id AND host = :host
            RETURNING may_write, expires_at <= now() AS has_expired
        ) SELECT * FROM given
        UNION ALL SELECT false, false
        WHERE NOT EXISTS (SELECT FROM given WHERE NOT has_expired) AND {_IS_SHARED_DISK}
        ORDER BY has_expired""",
        object_id=object_id,
        host=host,
        seconds=GRANT_SECONDS,
    )


async def purge(database: Database) -> None:
    """Delete the expired grants for objects that have no row, and so cannot be parents."""
    await database.value(
        """DELETE FROM storage_grants WHERE expires_at < now()
        AND NOT EXISTS (SELECT FROM stored_objects WHERE id = object_id)"""
    )
