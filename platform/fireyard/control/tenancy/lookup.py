"""Finding the organisation or the API key that a request names."""

from fireyard.model.errors import Code, NotFoundError
from fireyard.model.tenancy import ApiKey, Organisation
from fireyard.store.database import Database
from fireyard.store.tenancy import keys, organisations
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


async def find_key(database: Database, caller: Caller, id_or_key: str) -> ApiKey:
    """Return a key of the caller's organisation, or any key for an operator. It may be revoked."""
    within = None if caller.is_operator else caller.organisation_id
    if key := await keys.find(database, id_or_key, within):
        return key
    raise no_such_key()


def no_such_key() -> NotFoundError:
    """Return the error for an API key that is missing or hidden from the caller."""
    detail = "There is no key with that id or value. `fireyard key list` shows the ids."
    return NotFoundError(Code.NOT_FOUND, detail)
