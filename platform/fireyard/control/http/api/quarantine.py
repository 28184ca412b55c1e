"""Routes that quarantine and release a sandbox."""

from fastapi import APIRouter

from fireyard.control.http.shared.dependencies import AnAdmin, TheServices
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.model.sandboxes import QuarantineSandbox, SandboxInfo

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}/quarantine", tags=["operations"])


@router.post("")
async def quarantine_sandbox(
    services: TheServices, caller: AnAdmin, sandbox_id: str, request: QuarantineSandbox
) -> SandboxInfo:
    """Quarantine a sandbox: block its network, pause it and store a checkpoint.

    The sandbox cannot be resumed or deleted until it is released.
    """
    sandbox = await find_sandbox(services.database, caller, sandbox_id, as_operator=True)
    return await services.quarantines.impose(caller, sandbox, request.reason)


@router.delete("")
async def release_sandbox(services: TheServices, caller: AnAdmin, sandbox_id: str) -> SandboxInfo:
    """Release a sandbox from quarantine.

    The sandbox gets its network back, and resumes when it is next used. The checkpoint is kept.
    """
    sandbox = await find_sandbox(services.database, caller, sandbox_id, as_operator=True)
    return await services.quarantines.lift(caller, sandbox)
