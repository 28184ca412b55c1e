"""envd's health check, which E2B's clients use for `is_running`."""

from fastapi import APIRouter, Request

from fireyard.control.http.e2b.common import timeouts
from fireyard.control.http.e2b.envd.dependencies import AccessToken, find_by_token
from fireyard.control.http.shared.dependencies import TheServices
from fireyard.model.errors import Code, ConflictError
from fireyard.model.guest_protocol.machine import Ping

router = APIRouter()


@router.get("/health", status_code=204)
async def check_health(services: TheServices, http: Request, token: AccessToken = "") -> None:
    """Succeed if the sandbox is running and its agent answers."""
    _, sandbox = await find_by_token(services, http, token)
    if timeouts.is_paused(sandbox) and not sandbox.has_timed_out:
        raise ConflictError(Code.SANDBOX_ASLEEP, f"Sandbox {sandbox.id} is {sandbox.state}.")
    await (await timeouts.reach(services, sandbox)).call(Ping())
