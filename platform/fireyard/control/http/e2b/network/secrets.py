"""Routes for the named secrets that header rules refer to. The API never returns a value."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Response
from pydantic import AfterValidator, Field

from fireyard.control.http.e2b.common.dependencies import TheCaller
from fireyard.control.http.e2b.common.wire import Body, Json, invalid, items_of, only
from fireyard.control.http.shared.dependencies import IdempotencyKey, TheServices
from fireyard.control.http.shared.queries import Limit, QueryString, page
from fireyard.model import limits
from fireyard.model.credentials import Value
from fireyard.model.errors import Code, ConflictError, NotFoundError
from fireyard.model.fields import Metadata
from fireyard.model.ids import derived_id, new_id
from fireyard.store.e2b import secrets
from fireyard.store.e2b.secrets import SecretRow

router = APIRouter(prefix="/secrets")

_ID_PREFIX = "sec_"
_NAME = r"^[A-Za-z0-9_-]{1,128}$"
_Name = Annotated[str, Field(pattern=_NAME), AfterValidator(str.lower)]


class NewValue(Body):
    """A secret's value and metadata."""

    value: Value = Field(repr=False)
    metadata: Metadata | None = None


class NewSecret(NewValue):
    """A request to create a secret."""

    name: _Name
    randomized_placeholder: Annotated[bool, only(False)] = False


class SecretQuery(QueryString):
    """Pagination for listing secrets."""

    cursor: _Name | None = Field(None, alias="nextToken")
    limit: Limit = 100


async def _secret(
    services: TheServices, caller: TheCaller, name: Annotated[str, Path(pattern=_NAME)]
) -> SecretRow:
    return _require_found(name, await secrets.find(services.database, caller.project_id, name))


TheSecret = Annotated[SecretRow, Depends(_secret)]


@router.post("", status_code=201)
async def create_secret(
    services: TheServices, caller: TheCaller, body: NewSecret, key: IdempotencyKey = None
) -> Json:
    """Create a secret."""
    if body.name.startswith(_ID_PREFIX):
        raise invalid("name", f"only ids begin with {_ID_PREFIX}")
    database, project_id = services.database, caller.project_id
    repeat = services.secrets.digest(project_id, key or new_id(), body.model_dump_json())
    secret_id = _ID_PREFIX + derived_id(repeat)
    encrypted = await services.vault.encrypt(secret_id, body.value)
    await secrets.add(database, secret_id, project_id, body.name, encrypted, body.metadata or {})
    if (found := await secrets.find(database, project_id, body.name)) is None:
        raise invalid("name", f"the project has {limits.SECRETS_PER_PROJECT} secrets, the limit")
    if found.id != secret_id:
        detail = f"The project already has a secret named {body.name!r}."
        raise ConflictError(Code.ALREADY_EXISTS, detail, "name")
    return _describe(found)


@router.get("")
async def list_secrets(
    services: TheServices,
    caller: TheCaller,
    query: Annotated[SecretQuery, Query()],
    response: Response,
) -> list[Json]:
    """List the project's secrets, by name."""
    after, limit = query.cursor or "", query.limit
    found = await secrets.list_after(services.database, caller.project_id, after, limit + 1)
    return list(map(_describe, items_of(page(found, limit, lambda last: last.name), response)))


@router.get("/{name}")
async def show_secret(secret: TheSecret) -> Json:
    """Get a secret, without its value."""
    return _describe(secret)


@router.post("/{name}")
async def rotate_secret(services: TheServices, secret: TheSecret, body: NewValue) -> Json:
    """Replace a secret's value. The next request from any sandbox uses the new value."""
    encrypted = await services.vault.encrypt(secret.id, body.value)
    rotated = await secrets.rotate(services.database, secret.id, encrypted, body.metadata)
    return _describe(_require_found(secret.name, rotated))


@router.delete("/{name}", status_code=204)
async def delete_secret(services: TheServices, secret: TheSecret) -> None:
    """Delete a secret."""
    await secrets.delete(services.database, secret.id)


def _require_found(name: str, secret: SecretRow | None) -> SecretRow:
    if secret is None:
        raise NotFoundError(Code.CREDENTIAL_NOT_FOUND, f"There is no secret {name!r}.")
    return secret


def _describe(secret: SecretRow) -> Json:
    return {
        "secretID": secret.id,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": secret.metadata,
        "createdAt": secret.created_at,
        "updatedAt": secret.updated_at,
        "randomizedPlaceholder": False,
        "placeholder": f"${{e2b.secrets.{secret.name}}}",
    }
