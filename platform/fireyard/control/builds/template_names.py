"""Who may give a template which name."""

from fireyard.model import limits
from fireyard.model.builds import BuildTemplate
from fireyard.model.errors import Code, ForbiddenError, InvalidRequestError
from fireyard.model.sandboxes import DEFAULT_TEMPLATE
from fireyard.model.templates import bare_name, without_default_tag
from fireyard.store.database import Database
from fireyard.store.images import templates
from fireyard.store.tenancy.keys import Caller


def names_of(request: BuildTemplate) -> list[str]:
    """Return every name that a successful build gives its template version."""
    return sorted({request.name, *(f"{bare_name(request.name)}:{tag}" for tag in request.tags)})


def scope_of(project_id: str, shared: bool) -> str | None:
    """Return the project that owns a template name, or None for a shared name."""
    return None if shared else project_id


def require_may_change(caller: Caller, name: str, shared: bool) -> None:
    """Raise unless the caller may create, move or delete the name."""
    if shared and not caller.is_operator:
        detail = "shared: this needs an admin key of the organisation that operates the platform."
        raise ForbiddenError(Code.FORBIDDEN, detail, "shared")
    if shared and without_default_tag(name) == DEFAULT_TEMPLATE:
        detail = f"The shared {DEFAULT_TEMPLATE!r} ships with Fireyard. Choose another name."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "name")


async def require_may_name(
    database: Database, caller: Caller, names: list[str], shared: bool
) -> None:
    """Raise unless the caller may set all the names and stay within the limit on tags."""
    for name in names:
        require_may_change(caller, name, shared)
    others = await templates.count_other_tags(database, scope_of(caller.project_id, shared), names)
    if others + len(names) > limits.TEMPLATE_TAGS:
        detail = f"The limit is {limits.TEMPLATE_TAGS} template names and tags. Delete some first."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "name")
