"""Template versions, and the names and tags that refer to them.

The tables call a template version a release. A `project_id` of None means the shared templates.
"""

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
"""The disks of the newest untagged shared templates, which hosts fetch in advance."""

_BARE = "split_part(name, ':', 1)"
_ROWS = """SELECT name, project_id IS NULL AS shared, id, release, created_at
    FROM {} AS named JOIN template_releases ON id = release_id"""
_BUILT = """(
    SELECT project_id, name, release_id FROM tags
    UNION ALL SELECT CASE WHEN NOT shared THEN project_id END, name, release_id FROM builds
)"""


class TemplateVersionRow(Model):
    """A template version, under one of its names."""

    name: str
    shared: bool
    id: str
    release: TemplateVersion
    created_at: datetime

    @property
    def info(self) -> TemplateInfo:
        """Return the template as the API shows it."""
        version = self.release
        return TemplateInfo(
            name=bare_name(self.name),
            tag=None if "@" in self.name else self.name.partition(":")[2] or DEFAULT_TAG,
            release_id=self.id,
            shared=self.shared,
            **version.size.model_dump(),
            min_disk_mib=version.min_disk_mib,
            user=version.user,
            workdir=version.workdir,
            env=version.env or {},
            start=version.start,
            init=version.init or "none",
            entrypoint=version.entrypoint or [],
            created_at=self.created_at,
        )


async def add_version(database: Database, version: TemplateVersion) -> None:
    """Add a template version, unless it exists. Its disk must already be in the object store."""
    await database.value(
        "INSERT INTO template_releases (id, release) VALUES (:id, :version) ON CONFLICT DO NOTHING",
        id=version.id,
        version=version.model_dump(mode="json", exclude_none=True),
    )


async def tag(
    database: Database,
    project_id: str | None,
    name: str,
    release_id: str,
    key_id: str | None = None,
) -> None:
    """Point a name at a template version, on behalf of that API key."""
    values = {"name": without_default_tag(name), "release_id": release_id, "key_id": key_id}
    update = "UPDATE SET release_id = :release_id, set_by_key = :key_id, set_at = now()"
    if project_id is None:
        statement = f"""INSERT INTO template_tags VALUES (:name, :release_id, :key_id, now())
            ON CONFLICT (name) DO {update}"""
        await database.value(statement, **values)
    else:
        statement = f"""INSERT INTO project_tags
            VALUES (:project_id, :name, :release_id, :key_id, now())
            ON CONFLICT (project_id, name) DO {update}"""
        await database.value(statement, project_id=project_id, **values)


async def count_other_tags(database: Database, project_id: str | None, names: list[str]) -> int:
    """Count the project's tags, leaving out `names`."""
    count: int = await database.value(
        """SELECT count(*) FROM tags
        WHERE (project_id = :project_id OR project_id IS NULL AND :project_id::text IS NULL)
            AND name <> ALL (:names)""",
        project_id=project_id,
        names=[without_default_tag(name) for name in names],
    )
    return count


async def resolve(
    database: Database, reference: str, project_id: str | None = None
) -> TemplateVersionRow | None:
    """Find `name`, `name:tag` or `name@version`. The project's template hides a shared template."""
    visible = "(project_id = :project_id OR project_id IS NULL)"
    name, _, release_id = reference.partition("@")
    if not release_id:
        return await database.one(
            TemplateVersionRow,
            f"{_ROWS.format('tags')} WHERE {visible} AND name = :name ORDER BY 2 LIMIT 1",
            project_id=project_id,
            name=without_default_tag(name),
        )
    found = await database.one(
        TemplateVersionRow,
        f"""{_ROWS.format(_BUILT)} WHERE {visible} AND {_BARE} = :name AND id = :release_id
        ORDER BY 2 LIMIT 1""",
        project_id=project_id,
        name=name,
        release_id=release_id,
    )
    return found and found.model_copy(update={"name": reference})


async def find_owner(database: Database, reference: str) -> str | None:
    """Return a project that has this template version, or else the operator's default project.

    This checks no access, so it is only for the platform's own use.
    """
    owner: str | None = await database.value(
        f"""SELECT coalesce(
            (SELECT project_id FROM {_BUILT} AS built WHERE release_id = :release_id LIMIT 1),
            (
                SELECT projects.id FROM projects
                JOIN organisations ON organisations.id = organisation_id
                WHERE is_operator AND projects.name = 'default'
            )
        )""",
        release_id=reference.partition("@")[2],
    )
    return owner


async def list_after(
    database: Database, project_id: str, name: str | None, after: str, limit: int
) -> list[TemplateVersionRow]:
    """Return a page of visible tags, without the shared tags that the project's own tags hide."""
    return await database.page(
        TemplateVersionRow,
        _visible(name),
        project_id=project_id,
        name=name,
        after=after,
        limit=limit,
    )


async def list_outlines(
    database: Database, project_id: str, name: str | None
) -> list[TemplateVersionRow]:
    """Return every visible tag. The versions lack their variables and commands, which are large."""
    query = f"""SELECT name, shared, id, created_at,
        release - '{{env, start, entrypoint, image_command, workdir}}'::text[] AS release
        FROM ({_visible(name)}) AS tag ORDER BY name"""
    return await database.all(
        TemplateVersionRow, query, project_id=project_id, name=name, after="", limit=None
    )


def _visible(name: str | None) -> str:
    """Return the query for a page of tags. Each table gives at most one page, through an index."""
    matches = f"{_BARE} = :name" if name else ":name::text IS NULL"
    page = f"{matches} AND name > :after ORDER BY name LIMIT :limit"
    both = f"""(
        (SELECT project_id, name, release_id FROM project_tags
            WHERE project_id = :project_id AND {page})
        UNION ALL (SELECT NULL, name, release_id FROM template_tags WHERE {page})
    )"""
    return f"""SELECT DISTINCT ON (name) * FROM ({_ROWS.format(both)}) AS visible
        ORDER BY name, shared LIMIT :limit"""


async def delete(database: Database, project_id: str | None, reference: str) -> bool:
    """Delete one tag or, given a bare name, every tag and earlier version.

    Returns whether there was anything to delete.
    """
    has_tag = ":" in reference
    matches = "name = :name" if has_tag else f"{_BARE} = :name"
    has_deleted: bool = await database.value(
        f"""WITH own AS (
            DELETE FROM project_tags WHERE project_id = :project_id AND {matches} RETURNING 1
        ), shared AS (
            DELETE FROM template_tags WHERE :project_id::text IS NULL AND {matches} RETURNING 1
        ), earlier AS (
            UPDATE builds SET release_id = NULL
            WHERE NOT :has_tag AND {matches} AND release_id IS NOT NULL
                AND CASE WHEN shared
                    THEN :project_id::text IS NULL ELSE project_id = :project_id END
            RETURNING 1
        ) SELECT EXISTS (TABLE own UNION ALL TABLE shared UNION ALL TABLE earlier)""",
        project_id=project_id,
        name=without_default_tag(reference),
        has_tag=has_tag,
    )
    return has_deleted
