"""Routes that list, tag and delete templates."""

from typing import Annotated

from fastapi import APIRouter, Query

from fireyard.control.builds.template_names import require_may_change, require_may_name, scope_of
from fireyard.control.http.shared.dependencies import AUDITED_WITHOUT_BODY, TheCaller, TheServices
from fireyard.control.http.shared.queries import Limit, QueryString, page
from fireyard.control.sandboxes.sources import find_template
from fireyard.model.errors import Code, NotFoundError
from fireyard.model.fields import Name, Page, TaggedName, TemplateReference
from fireyard.model.templates import TagTemplate, TemplateInfo
from fireyard.store.images import templates
from fireyard.store.storage import stored_objects

router = APIRouter(prefix="/v1/templates", tags=["templates"], dependencies=[AUDITED_WITHOUT_BODY])


class TemplateQuery(QueryString):
    """The filters for listing templates."""

    name: Name | None = None
    cursor: TaggedName | None = None
    limit: Limit = 100


class ScopeQuery(QueryString):
    """Whether a request is for a shared template or for the project's own template."""

    shared: bool = False


@router.get("")
async def list_templates(
    services: TheServices, caller: TheCaller, query: Annotated[TemplateQuery, Query()]
) -> Page[TemplateInfo]:
    """List the project's templates and the shared templates, with one item for each tag.

    A project's template hides a shared template that has the same name.
    """
    found = await templates.list_after(
        services.database, caller.project_id, query.name, query.cursor or "", query.limit + 1
    )
    listed = page(found, query.limit, lambda last: last.name)
    return Page(items=[item.info for item in listed.items], next_cursor=listed.next_cursor)


@router.get("/{reference}")
async def show_template(
    services: TheServices, caller: TheCaller, reference: TemplateReference
) -> TemplateInfo:
    """Get the template version that a reference resolves to."""
    return (await find_template(services.database, reference, caller.project_id)).info


@router.put("/{reference}")
async def tag_template(
    services: TheServices, caller: TheCaller, reference: TaggedName, request: TagTemplate
) -> TemplateInfo:
    """Point a tag at a template version. Existing sandboxes keep their version."""
    database, scope = services.database, scope_of(caller.project_id, request.shared)
    await require_may_name(database, caller, [reference], request.shared)
    target = await find_template(database, request.target, caller.project_id, "target")
    await templates.tag(database, scope, reference, target.id, caller.id)
    return (await find_template(database, reference, scope)).info


@router.delete("/{reference}", status_code=204)
async def delete_template(
    services: TheServices,
    caller: TheCaller,
    reference: TaggedName,
    query: Annotated[ScopeQuery, Query()],
) -> None:
    """Delete one tag, or every tag if the reference is a bare name.

    Sandboxes and checkpoints are not affected.
    """
    database, scope = services.database, scope_of(caller.project_id, query.shared)
    require_may_change(caller, reference, query.shared)
    if not await templates.delete(database, scope, reference):
        owner = "There is no shared" if query.shared else "The project has no"
        detail = f"{owner} template named {reference!r}. Run `fireyard template list`."
        raise NotFoundError(Code.TEMPLATE_NOT_FOUND, detail)
    await stored_objects.note_disuse(database, caller.organisation_id)
