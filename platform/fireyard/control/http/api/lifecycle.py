"""What becomes of a sandbox's state: pausing, suspending, forking and checkpoints."""

from typing import Annotated

from fastapi import APIRouter, Query

from fireyard.control.http.shared.dependencies import (
    IdempotencyKey,
    TheCaller,
    TheSandbox,
    TheServices,
)
from fireyard.control.http.shared.queries import NewestFirstQuery, cursor_after, page
from fireyard.control.sandboxes.checkpoint import find_checkpoint
from fireyard.model.fields import Name, Page
from fireyard.model.sandboxes import Forked, ForkSandbox, ResumeSandbox, SandboxInfo
from fireyard.model.snapshots import CheckpointInfo, CreateCheckpoint, RollBack
from fireyard.store.storage import checkpoints

router = APIRouter(prefix="/v1", tags=["state"])


class CheckpointQuery(NewestFirstQuery):
    sandbox: Name | None = None


@router.post("/sandboxes/{sandbox_id}/pause")
async def pause_sandbox(services: TheServices, sandbox: TheSandbox) -> SandboxInfo:
    """It keeps its host and its memory there, and is lost if that host is."""
    return await services.pauser.pause(sandbox)


@router.post("/sandboxes/{sandbox_id}/suspend")
async def suspend_sandbox(services: TheServices, sandbox: TheSandbox) -> SandboxInfo:
    """Replies once it is in the object store. If that fails, it is left as it was."""
    return await services.suspender.suspend(sandbox)


@router.post("/sandboxes/{sandbox_id}/resume")
async def resume_sandbox(
    services: TheServices, sandbox: TheSandbox, request: ResumeSandbox | None = None
) -> SandboxInfo:
    return await services.resumer.resume(sandbox, request or ResumeSandbox())


@router.post("/sandboxes/{sandbox_id}/fork", status_code=201)
async def fork_sandbox(
    services: TheServices,
    sandbox: TheSandbox,
    request: ForkSandbox | None = None,
    idempotency_key: IdempotencyKey = None,
) -> Forked:
    """All the children are made, with its memory and processes, or none is."""
    children = await services.forks.fork(sandbox, (request or ForkSandbox()).count, idempotency_key)
    return Forked(items=list(children))


@router.post("/sandboxes/{sandbox_id}/checkpoints", status_code=201)
async def create_checkpoint(
    services: TheServices,
    sandbox: TheSandbox,
    request: CreateCheckpoint | None = None,
    idempotency_key: IdempotencyKey = None,
) -> CheckpointInfo:
    name = request.name if request else None
    return await services.checkpoints.create(sandbox, name, idempotency_key)


@router.post("/sandboxes/{sandbox_id}/rollback")
async def roll_back_sandbox(
    services: TheServices,
    caller: TheCaller,
    sandbox: TheSandbox,
    request: RollBack,
    idempotency_key: IdempotencyKey = None,
) -> SandboxInfo:
    """It keeps its id and its settings. All that it has done since the checkpoint is lost."""
    checkpoint = await find_checkpoint(
        services.database, caller, request.checkpoint, prefer_sandbox=sandbox.id
    )
    return await services.rollbacks.roll_back(sandbox, checkpoint, idempotency_key)


@router.get("/checkpoints")
async def list_checkpoints(
    services: TheServices, caller: TheCaller, query: Annotated[CheckpointQuery, Query()]
) -> Page[CheckpointInfo]:
    """Newest first."""
    found = await checkpoints.list_visible(
        services.database, caller, query.sandbox, query.before, query.limit + 1
    )
    return page(found, query.limit, lambda last: cursor_after(last.created_at, last.id))


@router.get("/checkpoints/{checkpoint}")
async def show_checkpoint(
    services: TheServices, caller: TheCaller, checkpoint: Name
) -> CheckpointInfo:
    return await find_checkpoint(services.database, caller, checkpoint)


@router.delete("/checkpoints/{checkpoint}", status_code=204)
async def delete_checkpoint(services: TheServices, caller: TheCaller, checkpoint: Name) -> None:
    """Sandboxes that came from it are not affected."""
    found = await find_checkpoint(services.database, caller, checkpoint)
    await checkpoints.delete(services.database, found.id)
