"""Who may give a template which name."""

from fireyard.model import limits
from fireyard.model.errors import Code, ForbiddenError, InvalidRequestError
from fireyard.model.sandboxes import DEFAULT_TEMPLATE
from fireyard.model.templates import without_default_tag
from fireyard.store.database import Database
from fireyard.store.images import templates
from fireyard.store.tenancy.keys import Caller


def scope_of(project_id: str, shared: bool) -> str | None:
    return None if shared else project_id


def require_may_change(caller: Caller, name: str, shared: bool) -> None:
    if shared and not caller.is_operator:
        detail = "shared: this needs an admin key of the organisation that operates the platform."
        raise ForbiddenError(Code.FORBIDDEN, detail, "shared")
    if shared and without_default_tag(name) == DEFAULT_TEMPLATE:
        detail = f"The shared {DEFAULT_TEMPLATE!r} comes with each release. Choose another name."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "name")


async def require_may_name(
    database: Database, caller: Caller, names: list[str], shared: bool
) -> None:
    for name in names:
        require_may_change(caller, name, shared)
    others = await templates.count_other_tags(database, scope_of(caller.project_id, shared), names)
    if others + len(names) > limits.TEMPLATE_TAGS:
        detail = f"There may be {limits.TEMPLATE_TAGS} names and tags. Delete some first."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "name")
