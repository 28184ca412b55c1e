"""What earlier builds of a project have made, by a key that sums up all that went into it."""

from datetime import datetime

from fireyard.model.fields import Model
from fireyard.model.templates import TemplateVersion
from fireyard.store.database import Database
from fireyard.store.images import templates
from fireyard.store.images.builds import BuildRow


class Cached(Model):
    key: str
    release: TemplateVersion
    snapshot_id: str | None = None
    entrypoint: list[str] = []


async def put(database: Database, build: BuildRow, entry: Cached) -> None:
    await templates.add_release(database, entry.release)
    await database.value(
        """INSERT INTO build_cache VALUES ($1, $2, $3, $4, $5, $6)
        ON CONFLICT (project_id, key) DO UPDATE SET release_id = $4, snapshot_id = $5,
            entrypoint = $6, created_at = now(), used_at = now()""",
        *(build.project_id, entry.key, build.organisation_id),
        *(entry.release.id, entry.snapshot_id, entry.entrypoint),
    )


async def find(
    database: Database, build: BuildRow, keys: list[str], since: datetime | None = None
) -> dict[str, Cached]:
    """It counts as a use."""
    found = await database.all(
        Cached,
        """UPDATE build_cache SET used_at = now() FROM template_releases
        WHERE project_id = $1 AND key = ANY ($2) AND id = release_id
            AND build_cache.created_at >= coalesce($3::timestamptz, '-infinity')
        RETURNING key, release, snapshot_id, entrypoint""",
        *(build.project_id, keys, since),
    )
    return {entry.key: entry for entry in found}


async def forget(database: Database, build: BuildRow, key: str) -> None:
    statement = "DELETE FROM build_cache WHERE project_id = $1 AND key = $2"
    await database.value(statement, build.project_id, key)


async def purge(database: Database, unused_seconds: float, project_id: str | None = None) -> None:
    """That of a project that is building stays."""
    await database.value(
        """DELETE FROM build_cache WHERE used_at <= now() - make_interval(secs => $1)
            AND project_id = coalesce($2, project_id)
            AND project_id NOT IN (SELECT project_id FROM builds WHERE finished_at IS NULL)""",
        *(unused_seconds, project_id),
    )
