"""Releases, and the names for them. A `project_id` of None means those that everyone shares."""

from datetime import datetime

from fireyard.model.fields import Model
from fireyard.model.templates import (
    DEFAULT_TAG,
    TemplateInfo,
    TemplateVersion,
    bare_name,
    without_default_tag,
)
from fireyard.store.database import Database

_FETCHED_AHEAD = 32
SHARED_DISKS = f"""ARRAY(
    SELECT release ->> 'disk_sha256' FROM template_tags JOIN template_releases ON id = release_id
    WHERE template_tags.name NOT LIKE '%:%' ORDER BY template_releases.created_at DESC
    LIMIT {_FETCHED_AHEAD}
)"""
"""Those of names without a tag, newest first."""

_BARE = "split_part(name, ':', 1)"
_ROWS = """SELECT name, project_id IS NULL AS shared, id, release, created_at
    FROM {} AS named JOIN template_releases ON id = release_id"""
_VISIBLE = f"""SELECT DISTINCT ON (name) * FROM ({_ROWS.format("tags")}
    WHERE (project_id = $1 OR project_id IS NULL) AND {_BARE} = coalesce($2, {_BARE}) AND name > $3
) AS visible ORDER BY name, shared"""
_BUILT = """(
    SELECT project_id, name, release_id FROM tags
    UNION ALL SELECT CASE WHEN NOT shared THEN project_id END, name, release_id FROM builds
)"""


class TemplateVersionRow(Model):
    name: str
    shared: bool
    id: str
    release: TemplateVersion
    created_at: datetime

    @property
    def info(self) -> TemplateInfo:
        release = self.release
        return TemplateInfo(
            name=bare_name(self.name),
            tag=None if "@" in self.name else self.name.partition(":")[2] or DEFAULT_TAG,
            release_id=self.id,
            shared=self.shared,
            **release.size.model_dump(),
            min_disk_mib=release.min_disk_mib,
            user=release.user,
            workdir=release.workdir,
            env=release.env or {},
            start=release.start,
            created_at=self.created_at,
        )


async def add_release(database: Database, release: TemplateVersion) -> None:
    """Its disk must already be in the object store."""
    await database.value(
        "INSERT INTO template_releases (id, release) VALUES ($1, $2) ON CONFLICT DO NOTHING",
        *(release.id, release.model_dump(mode="json", exclude_none=True)),
    )


async def tag(database: Database, project_id: str | None, name: str, release_id: str) -> None:
    name = without_default_tag(name)
    if project_id is None:
        statement = """INSERT INTO template_tags VALUES ($1, $2)
            ON CONFLICT (name) DO UPDATE SET release_id = $2"""
        await database.value(statement, name, release_id)
    else:
        statement = """INSERT INTO project_tags VALUES ($3, $1, $2)
            ON CONFLICT (project_id, name) DO UPDATE SET release_id = $2"""
        await database.value(statement, name, release_id, project_id)


async def count_other_tags(database: Database, project_id: str | None, names: list[str]) -> int:
    query = (
        "SELECT count(*) FROM tags WHERE project_id IS NOT DISTINCT FROM $1 AND name <> ALL ($2)"
    )
    return int(await database.value(query, project_id, list(map(without_default_tag, names))))


async def resolve(
    database: Database, reference: str, project_id: str | None = None
) -> TemplateVersionRow | None:
    """The project's own comes before a shared one."""
    visible = "(project_id = $1 OR project_id IS NULL)"
    name, _, release_id = reference.partition("@")
    if not release_id:
        query = f"{_ROWS.format('tags')} WHERE {visible} AND name = $2 ORDER BY 2 LIMIT 1"
        return await database.one(TemplateVersionRow, query, project_id, without_default_tag(name))
    query = (
        f"{_ROWS.format(_BUILT)} WHERE {visible} AND {_BARE} = $2 AND id = $3 ORDER BY 2 LIMIT 1"
    )
    found = await database.one(TemplateVersionRow, query, project_id, name, release_id)
    return found and found.model_copy(update={"name": reference})


async def find_owner(database: Database, reference: str) -> str | None:
    """For the platform's own needs: whoever has that release, or else the operator's project."""
    owner: str | None = await database.value(
        f"""SELECT coalesce(
            (SELECT project_id FROM {_BUILT} AS built WHERE release_id = $1 LIMIT 1),
            (
                SELECT projects.id FROM projects
                JOIN organisations ON organisations.id = organisation_id
                WHERE is_operator AND projects.name = 'default'
            )
        )""",
        reference.partition("@")[2],
    )
    return owner


async def list_after(
    database: Database, project_id: str, name: str | None, after: str, limit: int
) -> list[TemplateVersionRow]:
    """Without the shared ones that the project's own hide."""
    query = f"{_VISIBLE} LIMIT $4"
    return await database.page(TemplateVersionRow, query, project_id, name, after, limit)


async def list_outlines(
    database: Database, project_id: str, name: str | None
) -> list[TemplateVersionRow]:
    """Return every visible tag. The releases lack their variables and commands, which are large."""
    query = f"""SELECT name, shared, id, created_at,
        release - '{{env, start, entrypoint, workdir}}'::text[] AS release FROM ({_VISIBLE}) AS tag
        ORDER BY name"""
    return await database.all(TemplateVersionRow, query, project_id, name, "")


async def delete(database: Database, project_id: str | None, reference: str) -> bool:
    """One tag; or, by a bare name, every tag and earlier release. Returns whether there was any."""
    name, has_tag = without_default_tag(reference), ":" in reference
    matches = "name = $2" if has_tag else f"{_BARE} = $2"
    return bool(
        await database.value(
            f"""WITH
            own AS (DELETE FROM project_tags WHERE project_id = $1 AND {matches} RETURNING 1),
            shared AS (DELETE FROM template_tags WHERE $1::text IS NULL AND {matches} RETURNING 1),
            earlier AS (
                UPDATE builds SET release_id = NULL WHERE NOT $3 AND {matches}
                    AND release_id IS NOT NULL
                    AND CASE WHEN shared THEN $1::text IS NULL ELSE project_id = $1 END RETURNING 1
            ) SELECT EXISTS (TABLE own UNION ALL TABLE shared UNION ALL TABLE earlier)""",
            *(project_id, name, has_tag),
        )
    )
