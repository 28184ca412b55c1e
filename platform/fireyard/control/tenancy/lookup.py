from fireyard.model.errors import Code, NotFoundError
from fireyard.model.tenancy import (
    Organisation,
)
from fireyard.store.database import Database
from fireyard.store.tenancy import organisations
from fireyard.store.tenancy.keys import Caller


async def find_organisation(database: Database, caller: Caller, name: str | None) -> Organisation:
    """The caller's own, unless an operator names another."""
    name = name or caller.organisation
    is_visible = caller.is_operator or name == caller.organisation
    if is_visible and (found := await organisations.find(database, name)):
        return found
    raise no_such_organisation(name)


def no_such_organisation(name: str) -> NotFoundError:
    return NotFoundError(
        Code.NOT_FOUND, f"There is no organisation named {name!r}.", "organisation"
    )
