"""Routes for the credentials that the gateway adds to sandboxes' requests."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from fireyard.control.http.shared.dependencies import (
    AUDITED_WITHOUT_BODY,
    IdempotencyKey,
    TheCaller,
    TheServices,
)
from fireyard.control.http.shared.queries import LAST_NUMBER, NumberedQuery, PageQuery, page
from fireyard.model.credentials import (
    CreateCredential,
    CredentialInfo,
    CredentialUse,
    UpdateCredential,
)
from fireyard.model.fields import Page
from fireyard.store.egress import credentials

router = APIRouter(
    prefix="/v1/credentials", tags=["credentials"], dependencies=[AUDITED_WITHOUT_BODY]
)


class CredentialQuery(PageQuery):
    """The filters for listing credentials."""

    revoked: bool = Field(False, description="Include revoked credentials.")


@router.post("", status_code=201)
async def create_credential(
    services: TheServices,
    caller: TheCaller,
    request: CreateCredential,
    idempotency_key: IdempotencyKey = None,
) -> CredentialInfo:
    """Create a credential.

    The credential also applies to sandboxes that are already running. The API never returns its
    value.
    """
    return await services.credentials.create(caller, request, idempotency_key)


@router.get("")
async def list_credentials(
    services: TheServices, caller: TheCaller, query: Annotated[CredentialQuery, Query()]
) -> Page[CredentialInfo]:
    """List credentials, without their values."""
    found = await credentials.list_visible(
        services.database, caller, query.revoked, query.cursor or "", query.limit + 1
    )
    return page(found, query.limit, lambda credential: credential.id)


@router.get("/{credential_id}")
async def show_credential(
    services: TheServices, caller: TheCaller, credential_id: str
) -> CredentialInfo:
    """Get a credential, without its value."""
    return await services.credentials.find(caller, credential_id)


@router.patch("/{credential_id}")
async def update_credential(
    services: TheServices, caller: TheCaller, credential_id: str, changes: UpdateCredential
) -> CredentialInfo:
    """Rotate a credential or change its rate limit.

    The change applies to the next request from any sandbox.
    """
    return await services.credentials.update(caller, credential_id, changes)


@router.delete("/{credential_id}", status_code=204)
async def revoke_credential(services: TheServices, caller: TheCaller, credential_id: str) -> None:
    """Revoke a credential.

    The value is erased, and connections that have used the credential are closed. The record of its
    uses is kept.
    """
    await services.credentials.revoke(caller, credential_id)


@router.get("/{credential_id}/uses")
async def list_credential_uses(
    services: TheServices,
    caller: TheCaller,
    credential_id: str,
    query: Annotated[NumberedQuery, Query()],
) -> Page[CredentialUse]:
    """List a credential's uses, newest first. A user key sees only its own project's uses."""
    credential = await services.credentials.find(caller, credential_id)
    found = await credentials.list_uses(
        services.database, credential.id, caller, query.cursor or LAST_NUMBER, query.limit + 1
    )
    listed = page(found, query.limit, lambda use: str(use.number))
    return Page(items=list(listed.items), next_cursor=listed.next_cursor)
