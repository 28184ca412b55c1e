"""A project's converted images and earlier build steps, keyed by a hash of all their inputs."""

from datetime import datetime

from fireyard.model.fields import Model
from fireyard.model.templates import TemplateVersion
from fireyard.store.database import Database
from fireyard.store.images import templates
from fireyard.store.tenancy.keys import Caller


class Cached(Model):
    """A step's result: a snapshot and the template version under it, or only a version."""

    key: str
    release: TemplateVersion
    snapshot_id: str | None = None
    entrypoint: list[str] = []


async def put(database: Database, owner: Caller, entry: Cached) -> None:
    """Add or replace an entry."""
    await templates.add_version(database, entry.release)
    await database.value(
        """INSERT INTO build_cache
        VALUES (:project_id, :key, :organisation_id, :release_id, :snapshot_id, :entrypoint)
        ON CONFLICT (project_id, key) DO UPDATE
        SET release_id = :release_id, snapshot_id = :snapshot_id,
            entrypoint = :entrypoint, created_at = now(), used_at = now()""",
        project_id=owner.project_id,
        key=entry.key,
        organisation_id=owner.organisation_id,
        release_id=entry.release.id,
        snapshot_id=entry.snapshot_id,
        entrypoint=entry.entrypoint,
    )


async def find(
    database: Database, owner: Caller, keys: list[str], since: datetime | None = None
) -> dict[str, Cached]:
    """Return the entries for these keys, if made at or after `since`, and mark them as used."""
    found = await database.all(
        Cached,
        """UPDATE build_cache SET used_at = now() FROM template_releases
        WHERE project_id = :project_id AND key = ANY (:keys) AND id = release_id
            AND build_cache.created_at >= coalesce(:since::timestamptz, '-infinity')
        RETURNING key, release, snapshot_id, entrypoint""",
        project_id=owner.project_id,
        keys=keys,
        since=since,
    )
    return {entry.key: entry for entry in found}


async def find_image(database: Database, owner: Caller, key: str) -> Cached | None:
    """Like `find`, for a key that many creates use at once. The use is recorded once a minute."""
    return await database.one(
        Cached,
        """WITH used AS (
            UPDATE build_cache SET used_at = now()
            WHERE project_id = :project_id AND key = :key AND used_at < now() - interval '1 minute'
        ) SELECT key, release, snapshot_id, entrypoint
        FROM build_cache JOIN template_releases ON id = release_id
        WHERE project_id = :project_id AND key = :key""",
        project_id=owner.project_id,
        key=key,
    )


async def forget(database: Database, owner: Caller, key: str) -> None:
    """Delete one entry."""
    statement = "DELETE FROM build_cache WHERE project_id = :project_id AND key = :key"
    await database.value(statement, project_id=owner.project_id, key=key)


async def purge(database: Database, unused_seconds: float, project_id: str | None = None) -> None:
    """Delete unused entries, except those of projects that are building."""
    await database.value(
        """DELETE FROM build_cache WHERE used_at <= now() - make_interval(secs => :seconds)
            AND project_id = coalesce(:project_id, project_id)
            AND project_id NOT IN (SELECT project_id FROM builds WHERE finished_at IS NULL)""",
        seconds=unused_seconds,
        project_id=project_id,
    )
