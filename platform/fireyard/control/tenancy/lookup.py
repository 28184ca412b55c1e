"""Finding the organisation that a request names."""

from fireyard.model.errors import Code, NotFoundError
from fireyard.model.tenancy import Organisation
from fireyard.store.database import Database
from fireyard.store.tenancy import organisations
from fireyard.store.tenancy.keys import Caller


async def find_organisation(database: Database, caller: Caller, name: str | None) -> Organisation:
    """Return the caller's organisation, or the organisation that an operator names."""
    name = name or caller.organisation
    is_visible = caller.is_operator or name == caller.organisation
    if is_visible and (found := await organisations.find(database, name)):
        return found
    raise no_such_organisation(name)


def no_such_organisation(name: str) -> NotFoundError:
    """Return the error for an organisation that is missing or hidden from the caller."""
    return NotFoundError(
        Code.NOT_FOUND, f"There is no organisation named {name!r}.", "organisation"
    )
