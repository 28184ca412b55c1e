"""Organisations and their projects."""

from fireyard.model.ids import new_id
from fireyard.model.network import SetOrganisationNetwork
from fireyard.model.tenancy import DEFAULT_PROJECT, CreateOrganisation, Organisation, Project, Quota
from fireyard.store.database import Database


class OrganisationRow(Organisation):
    id: str


async def create(
    database: Database, request: CreateOrganisation, is_operator: bool = False
) -> Organisation | None:
    """Make an organisation with its default project. Returns None if the name is taken."""
    return await database.one(
        Organisation,
        """WITH organisation AS (
            INSERT INTO organisations (
                id, name, is_operator, max_sandboxes, max_vcpus, max_memory_mib,
                requests_per_second, max_stored_mib
            ) VALUES ($1, $2, $3, $4, $5, $6, $7, $10) ON CONFLICT DO NOTHING RETURNING *
        ), project AS (
            INSERT INTO projects (id, organisation_id, name) SELECT $8, id, $9 FROM organisation
        ) SELECT * FROM organisation""",
        new_id(),
        request.name,
        is_operator,
        request.max_sandboxes,
        request.max_vcpus,
        request.max_memory_mib,
        request.requests_per_second,
        new_id(),
        DEFAULT_PROJECT,
        request.max_stored_mib,
    )


async def find(database: Database, name: str) -> Organisation | None:
    return await database.one(Organisation, "SELECT * FROM organisations WHERE name = $1", name)


async def list_after(database: Database, after: str, limit: int) -> list[Organisation]:
    query = "SELECT * FROM organisations WHERE name > $1 ORDER BY name LIMIT $2"
    return await database.all(Organisation, query, after, limit)


async def change_quota(database: Database, name: str, changes: Quota) -> Organisation | None:
    """Set the limits that `changes` names. Lowering one below current use stops no sandbox."""
    return await database.one(
        Organisation,
        """UPDATE organisations AS organisation
        SET (max_sandboxes, max_vcpus, max_memory_mib, max_stored_mib, requests_per_second) = (
            SELECT max_sandboxes, max_vcpus, max_memory_mib, max_stored_mib, requests_per_second
            FROM jsonb_populate_record(organisation, $2)
        ) WHERE name = $1 RETURNING *""",
        name,
        changes.model_dump(exclude_unset=True),
    )


async def change_network(
    database: Database, name: str, changes: SetOrganisationNetwork
) -> OrganisationRow:
    changed = await database.one(
        OrganisationRow,
        """UPDATE organisations SET egress_changes = egress_changes + $4::boolean::integer,
            network_default = CASE WHEN $2 THEN $3 ELSE network_default END,
            network_ceiling = CASE WHEN $4 THEN $5 ELSE network_ceiling END
        WHERE name = $1 RETURNING *""",
        name,
        *("default" in changes.model_fields_set, changes.model_dump()["default"]),
        *("ceiling" in changes.model_fields_set, changes.model_dump()["ceiling"]),
    )
    assert changed is not None, "organisations are never removed"
    return changed


async def find_project_id(database: Database, organisation_id: str, name: str) -> str | None:
    query = "SELECT id FROM projects WHERE organisation_id = $1 AND name = $2"
    project_id: str | None = await database.value(query, organisation_id, name)
    return project_id


async def find_operator_ids(database: Database) -> tuple[str, str]:
    """Those of its organisation, and of its default project."""
    query = """SELECT (organisation_id, projects.id) FROM projects JOIN organisations
        ON organisations.id = organisation_id WHERE is_operator AND projects.name = $1"""
    organisation_id, project_id = await database.value(query, DEFAULT_PROJECT)
    return organisation_id, project_id


async def create_project(database: Database, organisation: str, name: str) -> Project | None:
    """Returns None if the organisation already has a project of that name."""
    return await database.one(
        Project,
        """INSERT INTO projects (id, organisation_id, name)
        SELECT $1, id, $3 FROM organisations WHERE name = $2
        ON CONFLICT DO NOTHING RETURNING name, $2 AS organisation, created_at""",
        new_id(),
        organisation,
        name,
    )


async def list_projects_after(
    database: Database, organisation: str, after: str, limit: int
) -> list[Project]:
    return await database.all(
        Project,
        """SELECT project.name, organisation.name AS organisation, project.created_at
        FROM projects AS project JOIN organisations AS organisation
            ON organisation.id = project.organisation_id
        WHERE organisation.name = $1 AND project.name > $2 ORDER BY project.name LIMIT $3""",
        organisation,
        after,
        limit,
    )
