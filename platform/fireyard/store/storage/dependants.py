"""Finding the whole objects that are needed, and what depends on a damaged object."""

from fireyard.model.fields import Model
from fireyard.model.storage import Damage, Kind
from fireyard.store.database import Database

_WHOLE_OBJECTS = """
    SELECT id, kind, bytes FROM stored_objects
    WHERE manifest IS NULL AND bytes IS NOT NULL AND unused_since IS NULL
    UNION SELECT id, 'snapshot', bytes FROM snapshots
    WHERE discarded_at IS NULL AND sha256 IS NOT NULL AND base_object IS NOT NULL
    UNION SELECT base_object, 'base', NULL FROM snapshots
    WHERE discarded_at IS NULL AND sha256 IS NOT NULL AND base_object IS NOT NULL
    UNION SELECT release ->> 'disk_sha256', 'disk', NULL FROM template_releases
    WHERE release ->> 'disk_sha256' IN (
        SELECT id FROM objects_in_use EXCEPT SELECT id FROM stored_objects
    )"""
_FULL_NAME = "concat_ws('/', organisation.name, project.name, named.name)"
_OWNERS = """LEFT JOIN projects AS project ON project.id = named.project_id
    LEFT JOIN organisations AS organisation ON organisation.id = project.organisation_id"""


class WholeObject(Model):
    """An upload, or something that release 0.1.0 stored. `bytes` is None if it is not recorded."""

    id: str
    kind: Kind
    bytes: int | None


async def list_whole_objects(database: Database, after: str, limit: int) -> list[WholeObject]:
    """Return a page of the whole objects that are in use, in order of id."""
    query = f"SELECT * FROM ({_WHOLE_OBJECTS}) AS needed WHERE id > :after ORDER BY id LIMIT :limit"
    return await database.all(WholeObject, query, after=after, limit=limit)


async def describe_damage(
    database: Database, key: str, problem: str, pack_id: int | None, object_id: str | None
) -> Damage:
    """List what cannot be restored without a pack, or without a whole object."""
    found = await database.one(
        Damage,
        f"""WITH broken AS (
            SELECT id FROM stored_objects WHERE :pack_id = ANY (packs) UNION SELECT :object_id
        ), broken_releases AS (
            SELECT id FROM template_releases
            WHERE release ->> 'disk_sha256' IN (SELECT id FROM broken)
        ), broken_snapshots AS (
            SELECT id FROM snapshots WHERE discarded_at IS NULL
                AND (id || volumes || base_object) && ARRAY(SELECT id FROM broken WHERE id <> '')
        ), broken_users AS (
            SELECT users.id, is_sandbox FROM (
                SELECT id, true AS is_sandbox, snapshot_id, release_id FROM sandboxes
                UNION ALL SELECT id, true, disk_snapshot_id, release_id FROM sandboxes
                UNION ALL SELECT id, false, snapshot_id, release_id FROM checkpoints
            ) AS users JOIN snapshots ON snapshots.id = snapshot_id
            WHERE snapshot_id IN (SELECT id FROM broken_snapshots)
                -- A snapshot of release 0.1.0 is a difference from its template's disk.
                OR base_object IS NOT NULL AND release_id IN (SELECT id FROM broken_releases)
        ) SELECT :key::text AS key, :problem::text AS problem,
            ARRAY(SELECT DISTINCT id FROM broken_users WHERE is_sandbox ORDER BY 1) AS sandboxes,
            ARRAY(SELECT id FROM broken_users WHERE NOT is_sandbox ORDER BY 1) AS checkpoints,
            ARRAY(
                SELECT sandbox_id || '/' || step FROM steps
                WHERE snapshot_id IN (SELECT id FROM broken_snapshots) ORDER BY sandbox_id, step
            ) AS steps,
            ARRAY(
                SELECT {_FULL_NAME} FROM volumes AS named {_OWNERS}
                WHERE version IN (SELECT id FROM broken) ORDER BY 1
            ) AS volumes,
            ARRAY(
                SELECT {_FULL_NAME} FROM tags AS named {_OWNERS}
                WHERE release_id IN (SELECT id FROM broken_releases) ORDER BY 1
            ) AS templates""",
        key=key,
        problem=problem,
        pack_id=pack_id,
        object_id=object_id,
    )
    assert found is not None
    return found
