"""Organisations and their projects."""

from fireyard.model.ids import new_id
from fireyard.model.network import SetOrganisationNetwork
from fireyard.model.tenancy import DEFAULT_PROJECT, CreateOrganisation, Organisation, Project, Quota
from fireyard.store.database import Database
from fireyard.store.oversight import policy_changes


class OrganisationRow(Organisation):
    """An organisation, with the id that the API does not show."""

    id: str


async def create(
    database: Database, request: CreateOrganisation, is_operator: bool = False
) -> Organisation | None:
    """Add an organisation with its default project. Returns None if the name is taken."""
    return await database.one(
        Organisation,
        """WITH organisation AS (
            INSERT INTO organisations (
                id, name, is_operator, max_sandboxes, max_vcpus, max_memory_mib,
                requests_per_second, max_stored_mib
            ) VALUES (
                :id, :name, :is_operator, :max_sandboxes, :max_vcpus, :max_memory_mib,
                :requests_per_second, :max_stored_mib
            ) ON CONFLICT DO NOTHING RETURNING *
        ), project AS (
            INSERT INTO projects (id, organisation_id, name)
            SELECT :project_id, id, :default_project FROM organisation
        ) SELECT * FROM organisation""",
        id=new_id(),
        name=request.name,
        is_operator=is_operator,
        max_sandboxes=request.max_sandboxes,
        max_vcpus=request.max_vcpus,
        max_memory_mib=request.max_memory_mib,
        requests_per_second=request.requests_per_second,
        project_id=new_id(),
        default_project=DEFAULT_PROJECT,
        max_stored_mib=request.max_stored_mib,
    )


async def find(database: Database, name: str) -> Organisation | None:
    """Return the organisation of that name."""
    return await database.one(
        Organisation, "SELECT * FROM organisations WHERE name = :name", name=name
    )


async def list_after(database: Database, after: str, limit: int) -> list[Organisation]:
    """Return a page of organisations, in order of name."""
    query = "SELECT * FROM organisations WHERE name > :after ORDER BY name LIMIT :limit"
    return await database.all(Organisation, query, after=after, limit=limit)


async def change_quota(database: Database, name: str, changes: Quota) -> Organisation | None:
    """Set the limits that `changes` names. Lowering a limit below current use stops no sandbox."""
    return await database.one(
        Organisation,
        """UPDATE organisations AS organisation
        SET (max_sandboxes, max_vcpus, max_memory_mib, max_stored_mib, requests_per_second) = (
            SELECT max_sandboxes, max_vcpus, max_memory_mib, max_stored_mib, requests_per_second
            FROM jsonb_populate_record(organisation, :changes)
        ) WHERE name = :name RETURNING *""",
        name=name,
        changes=changes.model_dump(exclude_unset=True),
    )


async def change_network(
    database: Database, name: str, changes: SetOrganisationNetwork, key_id: str
) -> OrganisationRow:
    """Set the default and maximum network policies that `changes` names."""
    values = {
        f"network_{field}": policy
        for field, policy in changes.model_dump().items()
        if field in changes.model_fields_set
    }
    async with database.transaction() as transaction:
        query = "SELECT id FROM organisations WHERE name = :name"
        owner_id = await transaction.value(query, name=name)
        await policy_changes.note(transaction, "organisations", owner_id, key_id, values)
        changed = await transaction.one(
            OrganisationRow,
            """UPDATE organisations AS organisation
            SET egress_changes = egress_changes + (:values::jsonb ? 'network_ceiling')::integer,
                (network_default, network_ceiling) = (
                    SELECT network_default, network_ceiling
                    FROM jsonb_populate_record(organisation, :values)
                )
            WHERE name = :name RETURNING *""",
            name=name,
            values=values,
        )
    assert changed is not None, "organisations are never removed"
    return changed


async def set_suspension(database: Database, name: str, reason: str | None) -> OrganisationRow:
    """Suspend the organisation, or resume it if `reason` is None. A repeat keeps the first time."""
    changed = await database.one(
        OrganisationRow,
        """UPDATE organisations SET egress_changes = egress_changes + 1,
            suspension = CASE WHEN :reason::text IS NOT NULL THEN jsonb_build_object(
                'at', coalesce(suspension -> 'at', to_jsonb(now())), 'reason', :reason::text
            ) END
        WHERE name = :name RETURNING *""",
        name=name,
        reason=reason,
    )
    assert changed is not None, "organisations are never removed"
    return changed


async def find_project_id(database: Database, organisation_id: str, name: str) -> str | None:
    """Return the id of the organisation's project of that name."""
    query = "SELECT id FROM projects WHERE organisation_id = :organisation_id AND name = :name"
    project_id: str | None = await database.value(query, organisation_id=organisation_id, name=name)
    return project_id


async def find_operator_ids(database: Database) -> tuple[str, str]:
    """Return the ids of the operator's organisation and of its default project."""
    query = """SELECT (organisation_id, projects.id) FROM projects JOIN organisations
        ON organisations.id = organisation_id
        WHERE is_operator AND projects.name = :default_project"""
    organisation_id, project_id = await database.value(query, default_project=DEFAULT_PROJECT)
    return organisation_id, project_id


async def create_project(database: Database, organisation: str, name: str) -> Project | None:
    """Add a project. Returns None if the organisation already has a project of that name."""
    return await database.one(
        Project,
        """INSERT INTO projects (id, organisation_id, name)
        SELECT :id, id, :name FROM organisations WHERE name = :organisation
        ON CONFLICT DO NOTHING RETURNING name, :organisation AS organisation, created_at""",
        id=new_id(),
        organisation=organisation,
        name=name,
    )


async def list_projects_after(
    database: Database, organisation: str, after: str, limit: int
) -> list[Project]:
    """Return a page of an organisation's projects, in order of name."""
    return await database.all(
        Project,
        """SELECT project.name, organisation.name AS organisation, project.created_at
        FROM projects AS project JOIN organisations AS organisation
            ON organisation.id = project.organisation_id
        WHERE organisation.name = :organisation AND project.name > :after
        ORDER BY project.name LIMIT :limit""",
        organisation=organisation,
        after=after,
        limit=limit,
    )
