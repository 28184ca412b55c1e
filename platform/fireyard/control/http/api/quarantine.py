from fastapi import APIRouter

from fireyard.control.http.shared.dependencies import AnAdmin, TheServices
from fireyard.control.sandboxes import quarantine
from fireyard.model.sandboxes import QuarantineSandbox, SandboxInfo

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}/quarantine", tags=["operations"])


@router.post("")
async def quarantine_sandbox(
    services: TheServices, caller: AnAdmin, sandbox_id: str, request: QuarantineSandbox
) -> SandboxInfo:
    """Cut its network, pause it and store a checkpoint. Nothing can then wake or delete it."""
    sandbox = await services.lifecycle.find(caller, sandbox_id, to_oversee=True)
    return await quarantine.impose(services, caller, sandbox, request.reason)


@router.delete("")
async def release_sandbox(services: TheServices, caller: AnAdmin, sandbox_id: str) -> SandboxInfo:
    """It has its network back, and stays asleep until it is used. The checkpoint stays."""
    sandbox = await services.lifecycle.find(caller, sandbox_id, to_oversee=True)
    return await quarantine.lift(services, caller, sandbox)
