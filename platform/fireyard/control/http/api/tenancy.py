"""Routes for organisations, projects and API keys."""

from typing import Annotated

from fastapi import APIRouter, Query, Request

from fireyard.control.http.shared.auditing import audited_as
from fireyard.control.http.shared.dependencies import (
    AnAdmin,
    AnOperator,
    AnUnauditedAdmin,
    TheCaller,
    TheServices,
)
from fireyard.control.http.shared.queries import PageQuery, page
from fireyard.control.oversight import suspension
from fireyard.control.tenancy.lookup import find_organisation, no_such_key, no_such_organisation
from fireyard.control.wiring import Services
from fireyard.model.errors import Code, ConflictError, NotFoundError
from fireyard.model.fields import Name, Page
from fireyard.model.tenancy import (
    ApiKey,
    CreateKey,
    CreateOrganisation,
    CreateProject,
    Identity,
    NameKey,
    NewApiKey,
    Organisation,
    Project,
    Quota,
    SuspendOrganisation,
)
from fireyard.store.tenancy import keys, organisations
from fireyard.store.tenancy.keys import Caller

router = APIRouter(prefix="/v1", tags=["tenancy"])


class OrganisationQuery(PageQuery):
    """The organisation to list. Only an operator may name another organisation."""

    organisation: Name | None = None


@router.get("/identity")
async def show_identity(caller: TheCaller) -> Identity:
    """Get the organisation, project and role of the API key that made this request."""
    return Identity(**caller.model_dump(), is_operator=caller.is_operator)


@router.post("/organisations", status_code=201)
async def create_organisation(
    services: TheServices, _: AnOperator, request: CreateOrganisation
) -> Organisation:
    """Create an organisation, with a project named `default`."""
    if created := await organisations.create(services.database, request):
        return created
    detail = f"There is already an organisation named {request.name!r}."
    raise ConflictError(Code.ALREADY_EXISTS, detail, "name")


@router.get("/organisations")
async def list_organisations(
    services: TheServices, _: AnOperator, query: Annotated[PageQuery, Query()]
) -> Page[Organisation]:
    """List organisations, by name."""
    found = await organisations.list_after(services.database, query.cursor or "", query.limit + 1)
    return page(found, query.limit, lambda organisation: organisation.name)


@router.get("/organisations/{name}")
async def show_organisation(services: TheServices, caller: TheCaller, name: Name) -> Organisation:
    """Get an organisation."""
    return await find_organisation(services.database, caller, name)


@router.patch("/organisations/{name}")
async def change_quota(
    services: TheServices, _: AnOperator, name: Name, changes: Quota
) -> Organisation:
    """Change an organisation's quota."""
    if changed := await organisations.change_quota(services.database, name, changes):
        return changed
    raise no_such_organisation(name)


@router.post("/organisations/{name}/suspend")
async def suspend_organisation(
    services: TheServices, operator: AnOperator, name: Name, request: SuspendOrganisation
) -> Organisation:
    """Lock an organisation out, without changing any of its settings.

    Its keys and its exposed ports get 403 `organisation_suspended`. Its sandboxes keep running,
    with no network.
    """
    organisation = await find_organisation(services.database, operator, name)
    return await suspension.suspend(
        services.database, services.egress, organisation, request.reason
    )


@router.post("/organisations/{name}/resume")
async def resume_organisation(
    services: TheServices, operator: AnOperator, name: Name
) -> Organisation:
    """End an organisation's suspension."""
    organisation = await find_organisation(services.database, operator, name)
    return await suspension.resume(services.database, services.egress, organisation)


@router.post("/projects", status_code=201)
async def create_project(services: TheServices, caller: AnAdmin, request: CreateProject) -> Project:
    """Create a project."""
    owner = await find_organisation(services.database, caller, request.organisation)
    if created := await organisations.create_project(services.database, owner.name, request.name):
        return created
    detail = f"Organisation {owner.name} already has a project named {request.name!r}."
    raise ConflictError(Code.ALREADY_EXISTS, detail, "name")


@router.get("/projects")
async def list_projects(
    services: TheServices, caller: AnAdmin, query: Annotated[OrganisationQuery, Query()]
) -> Page[Project]:
    """List an organisation's projects, by name."""
    owner = await find_organisation(services.database, caller, query.organisation)
    found = await organisations.list_projects_after(
        services.database, owner.name, query.cursor or "", query.limit + 1
    )
    return page(found, query.limit, lambda project: project.name)


@router.post("/keys", status_code=201)
async def create_key(services: TheServices, caller: AnAdmin, request: CreateKey) -> NewApiKey:
    """Create an API key. Only this response contains the key's value."""
    owner = await find_organisation(services.database, caller, request.organisation)
    created = await keys.create(services.database, owner.name, request, created_by_key=caller.id)
    if created:
        return created
    detail = f"Organisation {owner.name} has no project named {request.project!r}."
    raise NotFoundError(Code.NOT_FOUND, detail, "project")


@router.get("/keys")
async def list_keys(
    services: TheServices, caller: AnAdmin, query: Annotated[OrganisationQuery, Query()]
) -> Page[ApiKey]:
    """List an organisation's API keys, without their values."""
    owner = await find_organisation(services.database, caller, query.organisation)
    found = await keys.list_after(
        services.database, owner.name, query.cursor or "", query.limit + 1
    )
    return page(found, query.limit, lambda key: key.id)


@router.post("/keys/revoke")
async def revoke_key_by_id_or_value(
    services: TheServices, caller: AnUnauditedAdmin, http: Request, request: NameKey
) -> ApiKey:
    """Revoke an API key by its id or value, and return the key's details.

    Use this route when you have the value, which must never appear in a URL.
    """
    return await _revoke(services, caller, http, request.key)


@router.delete("/keys/{key_id}", status_code=204)
async def revoke_key(
    services: TheServices, caller: AnUnauditedAdmin, http: Request, key_id: str
) -> None:
    """Revoke an API key. New requests fail at once, and open streams end within two heartbeats."""
    await _revoke(services, caller, http, key_id)


async def _revoke(services: Services, caller: Caller, http: Request, id_or_key: str) -> ApiKey:
    """Revoke a key. The audit entry holds the key's id, and never what the caller sent."""
    database, within = services.database, None if caller.is_operator else caller.organisation_id
    key = await keys.find(database, id_or_key, within)
    path = f"{router.prefix}/keys/{key.id if key else 'unknown'}"
    async with audited_as(database, caller, revoke_key.__name__, path):
        if key is None:
            raise no_such_key()
        return key.model_copy(update={"revoked_at": await keys.revoke(database, key.id)})
