"""Routes that create, list, update and delete sandboxes."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import AfterValidator, Field

from fireyard.control.http.shared.dependencies import (
    IdempotencyKey,
    TheCaller,
    TheSandbox,
    TheServices,
)
from fireyard.control.http.shared.queries import NewestFirstQuery, PageQuery, cursor_after, page
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.model import limits
from fireyard.model.errors import Code, InvalidRequestError
from fireyard.model.fields import Page, byte_length
from fireyard.model.sandboxes import (
    Batch,
    CreateBatch,
    CreateSandbox,
    Deletion,
    SandboxInfo,
    State,
    UpdateSandbox,
)
from fireyard.store.lifecycle import sandboxes

router = APIRouter(prefix="/v1/sandboxes", tags=["sandboxes"])


def _check_pair(pair: str) -> str:
    byte_length(pair)
    if "=" not in pair:
        raise ValueError("write it as name=value")
    return pair


_Pair = Annotated[str, AfterValidator(_check_pair)]


class SandboxQuery(NewestFirstQuery):
    """The filters for listing sandboxes."""

    state: list[State] = Field([], description="The states to list. Defaults to all but `deleted`.")
    metadata: list[_Pair] = Field(
        [], max_length=limits.METADATA_ENTRIES, description="`name=value`; all must match."
    )


class DeleteQuery(PageQuery):
    """Which sandboxes to delete."""

    metadata: list[_Pair] = Field(
        min_length=1,
        max_length=limits.METADATA_ENTRIES,
        description="`name=value`; all must match.",
    )


@router.post("", status_code=201)
async def create_sandbox(
    http: Request,
    services: TheServices,
    caller: TheCaller,
    request: CreateSandbox | None = None,
    idempotency_key: IdempotencyKey = None,
) -> SandboxInfo:
    """Create a sandbox. The response comes once the sandbox is ready for commands."""
    wanted = request or CreateSandbox()
    return await services.waiting_creates.create(
        caller,
        wanted,
        1,
        idempotency_key,
        lambda caller, key, source: services.creator.create(caller, wanted, key, source),
        partial(_until_disconnected, http),
    )


@router.post("/batch", status_code=201)
async def create_batch(
    http: Request,
    services: TheServices,
    caller: TheCaller,
    request: CreateBatch,
    idempotency_key: IdempotencyKey = None,
) -> Batch:
    """Create several identical sandboxes. Either every sandbox is created, or none is."""
    first = await services.waiting_creates.create(
        caller,
        request,
        request.count,
        idempotency_key,
        lambda caller, key, source: services.batches.create(caller, request, key, source),
        partial(_until_disconnected, http),
    )
    return Batch(items=list(await services.batches.list_created(first)))


@router.delete("")
async def delete_sandboxes(
    services: TheServices, caller: TheCaller, query: Annotated[DeleteQuery, Query()]
) -> Page[Deletion]:
    """Delete one page of the sandboxes that have this metadata, in the API key's own project.

    Repeat the request with `cursor` until `next_cursor` is null.
    """
    ids = await sandboxes.list_labelled_after(
        services.database,
        caller.project_id,
        _parse_pairs(query.metadata),
        query.cursor or "",
        query.limit + 1,
    )
    chosen = page(ids, query.limit, str)
    deletions = await services.deleter.delete_each(chosen.items)
    return Page(items=deletions, next_cursor=chosen.next_cursor)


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
        metadata=_parse_pairs(query.metadata),
        before=query.before,
        limit=query.limit + 1,
    )
    return page(found, query.limit, lambda last: cursor_after(last.created_at, last.id))


@router.get("/{sandbox_id}")
async def show_sandbox(
    services: TheServices, caller: TheCaller, sandbox_id: str, allow_deleted: bool = False
) -> SandboxInfo:
    """Get a sandbox. A deleted sandbox is not found, unless `allow_deleted` is set."""
    return await find_sandbox(services.database, caller, sandbox_id, or_deleted=allow_deleted)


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


def _parse_pairs(pairs: list[str]) -> dict[str, str]:
    parsed = dict(pair.split("=", 1) for pair in pairs)
    if len(parsed) < len(set(pairs)):
        detail = "metadata: give each name once, because a sandbox must match every pair."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "metadata")
    return parsed


async def _until_disconnected(http: Request) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass
