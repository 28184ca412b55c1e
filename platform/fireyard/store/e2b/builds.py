"""E2B's two-step builds, and the history of a template's builds."""

from datetime import datetime
from typing import Literal

from fireyard.model.fields import Model
from fireyard.model.sandboxes import MachineSize
from fireyard.store.database import Database


class Announcement(Model):
    """The first of the two requests with which an E2B client starts a build."""

    format_version: Literal[1] = 1
    idempotency_key: str
    """The build's id is derived from this key."""
    name: str
    tags: list[str]
    vcpus: int | None
    memory_mib: int | None
    added_steps: int = 0
    """How many steps control has added before the client's steps."""


class PastBuild(Model):
    """One entry in a template's build history."""

    id: str
    status: str
    release_id: str | None
    size: MachineSize | None
    created_at: datetime
    finished_at: datetime | None


class Use(Model):
    """How many sandboxes have started from a template, and when the latest did."""

    count: int
    latest: datetime | None


async def announce(
    database: Database, build_id: str, project_id: str, announcement: Announcement
) -> None:
    """Store or replace the first request of a build."""
    await database.value(
        """INSERT INTO e2b_builds VALUES (:build_id, :project_id, :announcement)
        ON CONFLICT (id) DO UPDATE SET announcement = :announcement""",
        build_id=build_id,
        project_id=project_id,
        announcement=announcement.model_dump(),
    )


async def find(database: Database, build_id: str, project_id: str) -> Announcement | None:
    """Return the first request of one of the project's builds."""
    query = "SELECT announcement FROM e2b_builds WHERE id = :build_id AND project_id = :project_id"
    found = await database.value(query, build_id=build_id, project_id=project_id)
    return Announcement.model_validate(found) if found else None


async def list_past(database: Database, project_id: str, name: str, limit: int) -> list[PastBuild]:
    """Return a template's builds, newest first."""
    return await database.all(
        PastBuild,
        """SELECT build.id, status, release_id, build.created_at, finished_at,
            template.release -> 'size' AS size
        FROM builds AS build LEFT JOIN template_releases AS template ON template.id = release_id
        WHERE project_id = :project_id AND split_part(name, ':', 1) = :name
        ORDER BY build.created_at DESC, build.id DESC LIMIT :limit""",
        project_id=project_id,
        name=name,
        limit=limit,
    )


async def count_uses(database: Database, project_id: str, except_label: str) -> dict[str, Use]:
    """Count sandboxes by template name, leaving out those that have `except_label`.

    A deleted sandbox counts until its row is purged.
    """
    found = await database.value(
        """SELECT jsonb_object_agg(name, to_jsonb(use)) FROM (
            SELECT substring(template FROM '^[^:@]+') AS name, count(*), max(created_at) AS latest
            FROM sandboxes WHERE project_id = :project_id AND NOT metadata ? :except_label
            GROUP BY 1
        ) AS use""",
        project_id=project_id,
        except_label=except_label,
    )
    return {name: Use.model_validate(use) for name, use in (found or {}).items()}


async def purge(database: Database, older_than_seconds: float) -> None:
    """Delete old announcements."""
    statement = "DELETE FROM e2b_builds WHERE created_at < now() - make_interval(secs => :seconds)"
    await database.value(statement, seconds=older_than_seconds)
