"""Routes that create, list, update and delete sandboxes."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import AfterValidator, Field

from fireyard.control.http.shared.dependencies import (
    IdempotencyKey,
    TheCaller,
    TheSandbox,
    TheServices,
)
from fireyard.control.http.shared.queries import NewestFirstQuery, cursor_after, page
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.model import limits
from fireyard.model.fields import Page, byte_length
from fireyard.model.sandboxes import CreateSandbox, SandboxInfo, State, UpdateSandbox
from fireyard.store.lifecycle import sandboxes

router = APIRouter(prefix="/v1/sandboxes", tags=["sandboxes"])


def _check_pair(pair: str) -> str:
    byte_length(pair)
    if "=" not in pair:
        raise ValueError("write it as name=value")
    return pair


class SandboxQuery(NewestFirstQuery):
    """The filters for listing sandboxes."""

    state: list[State] = Field([], description="The states to list. Defaults to all but `deleted`.")
    metadata: list[Annotated[str, AfterValidator(_check_pair)]] = Field(
        [], max_length=limits.METADATA_ENTRIES, description="`name=value`; all must match."
    )


@router.post("", status_code=201)
async def create_sandbox(
    services: TheServices,
    caller: TheCaller,
    request: CreateSandbox | None = None,
    idempotency_key: IdempotencyKey = None,
) -> SandboxInfo:
    """Create a sandbox. The response comes once the sandbox is ready for commands."""
    return await services.creator.create(caller, request or CreateSandbox(), idempotency_key)


@router.get("")
async def list_sandboxes(
    services: TheServices, caller: TheCaller, query: Annotated[SandboxQuery, Query()]
) -> Page[SandboxInfo]:
    """List sandboxes, newest first.

    A user key sees its project's sandboxes. An admin key sees its organisation's sandboxes.
    """
    found = await sandboxes.list_visible(
        services.database,
        caller,
        states=query.state or [state for state in State if state != State.DELETED],
        metadata=dict(pair.split("=", 1) for pair in query.metadata),
        before=query.before,
        limit=query.limit + 1,
    )
    return page(found, query.limit, lambda last: cursor_after(last.created_at, last.id))


@router.get("/{sandbox_id}")
async def show_sandbox(sandbox: TheSandbox) -> SandboxInfo:
    """Get a sandbox."""
    return sandbox


@router.patch("/{sandbox_id}")
async def update_sandbox(
    services: TheServices, caller: TheCaller, sandbox: TheSandbox, changes: UpdateSandbox
) -> SandboxInfo:
    """Change a sandbox's settings.

    With a new network policy, the response comes once every connection that the policy does not
    allow is closed.
    """
    return await services.updater.update(sandbox, changes, caller.id)


@router.delete("/{sandbox_id}", status_code=204)
async def delete_sandbox(services: TheServices, caller: TheCaller, sandbox_id: str) -> None:
    """Delete a sandbox in any state. The request is safe to repeat.

    A 409 with `volume_data_lost` means that the sandbox is deleted, but a volume lost some writes.
    """
    sandbox = await find_sandbox(services.database, caller, sandbox_id, or_deleted=True)
    await services.deleter.delete(sandbox)
