"""What a backup must contain, and the revocations that a restore must keep."""

from collections.abc import Mapping
from datetime import datetime

from fireyard.model.fields import Model
from fireyard.store.database import Database
from fireyard.store.schema_presence import has_any_schema
from fireyard.store.storage.dependants import WholeObject
from fireyard.store.storage.packs import PackRow

OLDEST_SCHEMA = 18
"""The first schema version in which these statements work."""

# Every other object is kept only for the retention period. `stored_objects.forget` can remove it.
_NEEDED = """SELECT * FROM stored_objects
    WHERE unused_since IS NULL OR prefix IS NOT NULL
        OR id IN (SELECT id FROM objects_in_use UNION SELECT parent_id FROM stored_objects)"""


class DatabaseView(Model):
    """One moment of the database. `snapshot` lets pg_dump read the same moment."""

    snapshot: str
    at: datetime
    server_version: int
    running_sandboxes: int
    unsaved_sandboxes: int


class _Revoked(Model):
    id: str
    revoked_at: datetime


async def freeze_view(transaction: Database) -> None:
    """Make every later statement of a new transaction see the same moment."""
    await transaction.value("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")


async def read_schema_version(database: Database) -> int | None:
    """Return the number of the newest migration, or None if this is not a platform's database."""
    if not await has_any_schema(database):
        return None
    version: int | None = await database.value("SELECT max(version) FROM schema_migrations")
    return version


async def read_platform_id(database: Database) -> str | None:
    """Return the id of the operator's organisation, which is random and never changes."""
    found: str | None = await database.value("SELECT id FROM organisations WHERE is_operator")
    return found


async def export_view(transaction: Database) -> DatabaseView:
    """Describe the moment that the transaction sees."""
    view = await transaction.one(
        DatabaseView,
        """SELECT pg_export_snapshot() AS snapshot, now() AS at,
            current_setting('server_version_num')::integer / 10000 AS server_version,
            count(*) AS running_sandboxes,
            count(*) FILTER (WHERE saved.sha256 IS NULL) AS unsaved_sandboxes
        FROM sandboxes LEFT JOIN snapshots AS saved ON saved.id = snapshot_id
        WHERE state IN ('creating', 'running', 'paused')""",
    )
    assert view is not None
    return view


async def list_needed_packs(database: Database) -> list[PackRow]:
    """Return the packs and manifests of every object that is in use."""
    query = f"SELECT * FROM packs WHERE id IN (SELECT unnest(packs) FROM ({_NEEDED}) AS needed)"
    return await database.all(PackRow, query)


async def list_needed_whole_objects(database: Database) -> list[WholeObject]:
    """Return the objects in use that have a row and are not stored in packs."""
    query = f"SELECT * FROM ({_NEEDED}) AS needed WHERE manifest IS NULL AND bytes IS NOT NULL"
    return await database.all(WholeObject, query)


async def list_revoked_keys(database: Database) -> dict[str, datetime]:
    """Return when each revoked API key was revoked, by id."""
    query = "SELECT id, revoked_at FROM api_keys WHERE revoked_at IS NOT NULL"
    return {row.id: row.revoked_at for row in await database.all(_Revoked, query)}


async def list_revoked_credentials(database: Database) -> dict[str, datetime]:
    """Return when each revoked credential was revoked, by id."""
    query = "SELECT id, revoked_at FROM credentials WHERE revoked_at IS NOT NULL"
    return {row.id: row.revoked_at for row in await database.all(_Revoked, query)}


async def revoke_keys_again(database: Database, times: Mapping[str, datetime]) -> list[str]:
    """Revoke these API keys as of these times. Returns the ids of the keys that were live."""
    ids = await database.value(
        """WITH revoked AS (
            UPDATE api_keys SET revoked_at = known.at
            FROM unnest(:ids::text[], :times::timestamptz[]) AS known (id, at)
            WHERE api_keys.id = known.id AND revoked_at IS NULL RETURNING known.id
        ) SELECT array_agg(id ORDER BY id) FROM revoked""",
        ids=list(times),
        times=list(times.values()),
    )
    return list(ids or [])


async def revoke_credentials_again(database: Database, times: Mapping[str, datetime]) -> list[str]:
    """Revoke these credentials as of these times, and erase their values.

    Returns the ids of the credentials that were live.
    """
    ids = await database.value(
        """WITH revoked AS (
            UPDATE credentials SET revoked_at = known.at, sealed = NULL
            FROM unnest(:ids::text[], :times::timestamptz[]) AS known (id, at)
            WHERE credentials.id = known.id AND revoked_at IS NULL RETURNING known.id
        ) SELECT array_agg(id ORDER BY id) FROM revoked""",
        ids=list(times),
        times=list(times.values()),
    )
    return list(ids or [])
