"""Routes that pause, suspend, resume, fork, checkpoint and roll back sandboxes."""

from typing import Annotated

from fastapi import APIRouter, Query

from fireyard.control.builds.access import require_may_use
from fireyard.control.http.shared.dependencies import (
    IdempotencyKey,
    TheCaller,
    TheSandbox,
    TheServices,
)
from fireyard.control.http.shared.queries import NewestFirstQuery, cursor_after, page
from fireyard.control.sandboxes.checkpoint import find_checkpoint
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.control.sandboxes.resume import require_size
from fireyard.model.fields import Name, Page
from fireyard.model.sandboxes import Forked, ForkSandbox, ResumeSandbox, SandboxInfo
from fireyard.model.snapshots import CheckpointInfo, CreateCheckpoint, RollBack
from fireyard.store.lifecycle.sandbox_rows import RESIDENT
from fireyard.store.storage import checkpoints

router = APIRouter(prefix="/v1", tags=["state"])


class CheckpointQuery(NewestFirstQuery):
    """The filters for listing checkpoints."""

    sandbox: Name | None = None


@router.post("/sandboxes/{sandbox_id}/pause")
async def pause_sandbox(services: TheServices, sandbox: TheSandbox) -> SandboxInfo:
    """Pause a sandbox. Its memory stays on its host, so that memory is lost if the host fails."""
    return await services.pauser.pause(sandbox)


@router.post("/sandboxes/{sandbox_id}/suspend")
async def suspend_sandbox(services: TheServices, sandbox: TheSandbox) -> SandboxInfo:
    """Suspend a sandbox to the object store.

    The response comes once the snapshot is stored. If the upload fails, the sandbox keeps its
    previous state.
    """
    return await services.suspender.suspend(sandbox)


@router.post("/sandboxes/{sandbox_id}/resume")
async def resume_sandbox(
    services: TheServices, sandbox: TheSandbox, request: ResumeSandbox | None = None
) -> SandboxInfo:
    """Resume a paused or suspended sandbox. With `from_disk`, its size can change."""
    request = request or ResumeSandbox()
    if request.disk_mib:
        if sandbox.state in RESIDENT:  # A refused request must not grow the disk.
            require_size(sandbox, request)
        sandbox = await services.resizer.grow_disk(sandbox, request.disk_mib)
    return await services.resumer.resume(sandbox, request)


@router.post("/sandboxes/{sandbox_id}/fork", status_code=201)
async def fork_sandbox(
    services: TheServices,
    caller: TheCaller,
    sandbox_id: str,
    request: ForkSandbox | None = None,
    idempotency_key: IdempotencyKey = None,
) -> Forked:
    """Fork a sandbox, with its memory and processes. Either every child is created, or none is.

    With `step`, the children start from that step, even if the sandbox has been deleted.
    """
    request, database = request or ForkSandbox(), services.database
    sandbox = await find_sandbox(database, caller, sandbox_id, or_deleted=request.step is not None)
    await require_may_use(database, caller, sandbox)
    children = await services.forks.fork(sandbox, request, idempotency_key, caller.id)
    return Forked(items=list(children))


@router.post("/sandboxes/{sandbox_id}/checkpoints", status_code=201)
async def create_checkpoint(
    services: TheServices,
    sandbox: TheSandbox,
    request: CreateCheckpoint | None = None,
    idempotency_key: IdempotencyKey = None,
) -> CheckpointInfo:
    """Save a sandbox's memory and disk as a checkpoint."""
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
    """Roll a sandbox back to a checkpoint, or to a step of its history.

    The sandbox keeps its id and settings, and loses everything that it has done since. Its later
    steps are kept, and marked as abandoned.
    """
    if request.step is not None:
        step = await services.history.require_stored(sandbox, request.step, "step")
        return await services.rollbacks.roll_back(sandbox, step, idempotency_key)
    checkpoint = await find_checkpoint(
        services.database, caller, str(request.checkpoint), prefer_sandbox=sandbox.id
    )
    return await services.rollbacks.roll_back(sandbox, checkpoint, idempotency_key)


@router.get("/checkpoints")
async def list_checkpoints(
    services: TheServices, caller: TheCaller, query: Annotated[CheckpointQuery, Query()]
) -> Page[CheckpointInfo]:
    """List checkpoints, newest first."""
    found = await checkpoints.list_visible(
        services.database, caller, query.sandbox, query.before, query.limit + 1
    )
    return page(found, query.limit, lambda last: cursor_after(last.created_at, last.id))


@router.get("/checkpoints/{checkpoint}")
async def show_checkpoint(
    services: TheServices, caller: TheCaller, checkpoint: Name
) -> CheckpointInfo:
    """Get a checkpoint by its id or name."""
    return await find_checkpoint(services.database, caller, checkpoint)


@router.delete("/checkpoints/{checkpoint}", status_code=204)
async def delete_checkpoint(services: TheServices, caller: TheCaller, checkpoint: Name) -> None:
    """Delete a checkpoint. Sandboxes that were created from the checkpoint are not affected."""
    found = await find_checkpoint(services.database, caller, checkpoint)
    await checkpoints.delete(services.database, found.id)
