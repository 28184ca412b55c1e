"""Builds that have been announced, and the record of a template's builds."""

from datetime import datetime
from typing import Literal

from fireyard.model.fields import Model
from fireyard.model.sandboxes import MachineSize
from fireyard.store.database import Database


class Announcement(Model):
    format_version: Literal[1] = 1
    idempotency_key: str
    """The build's id follows from it."""
    name: str
    tags: list[str]
    vcpus: int | None
    memory_mib: int | None
    added_steps: int = 0
    """How many of ours come before the client's."""


class PastBuild(Model):
    id: str
    status: str
    release_id: str | None
    size: MachineSize | None
    created_at: datetime
    finished_at: datetime | None


class Use(Model):
    count: int
    latest: datetime | None


async def announce(
    database: Database, build_id: str, project_id: str, announcement: Announcement
) -> None:
    await database.value(
        """INSERT INTO e2b_builds VALUES ($1, $2, $3)
        ON CONFLICT (id) DO UPDATE SET announcement = $3""",
        *(build_id, project_id, announcement.model_dump()),
    )


async def find(database: Database, build_id: str, project_id: str) -> Announcement | None:
    query = "SELECT announcement FROM e2b_builds WHERE id = $1 AND project_id = $2"
    found = await database.value(query, build_id, project_id)
    return Announcement.model_validate(found) if found else None


async def list_past(database: Database, project_id: str, name: str, limit: int) -> list[PastBuild]:
    """Newest first."""
    return await database.all(
        PastBuild,
        """SELECT build.id, status, release_id, build.created_at, finished_at,
            template.release -> 'size' AS size
        FROM builds AS build LEFT JOIN template_releases AS template ON template.id = release_id
        WHERE project_id = $1 AND split_part(name, ':', 1) = $2
        ORDER BY build.created_at DESC, build.id DESC LIMIT $3""",
        *(project_id, name, limit),
    )


async def count_uses(database: Database, project_id: str, except_label: str) -> dict[str, Use]:
    """By template, among the sandboxes that are still remembered."""
    found = await database.value(
        """SELECT jsonb_object_agg(name, to_jsonb(use)) FROM (
            SELECT substring(template FROM '^[^:@]+') AS name, count(*), max(created_at) AS latest
            FROM sandboxes WHERE project_id = $1 AND NOT metadata ? $2 GROUP BY 1
        ) AS use""",
        *(project_id, except_label),
    )
    return {name: Use.model_validate(use) for name, use in (found or {}).items()}


async def purge(database: Database, older_than_seconds: float) -> None:
    statement = "DELETE FROM e2b_builds WHERE created_at < now() - make_interval(secs => $1)"
    await database.value(statement, older_than_seconds)
