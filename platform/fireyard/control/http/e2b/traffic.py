"""Who may reach a sandbox's ports, as E2B has it: anyone, or whoever has its traffic token."""

from fireyard.control.guest.client import Guest
from fireyard.control.http.e2b import clock, tokens
from fireyard.control.http.ports.addressing import PortRequest
from fireyard.control.wiring import Services
from fireyard.model.e2b import INTERPRETER_PORT, TRAFFIC_TOKEN_HEADER
from fireyard.model.errors import Code, ConflictError, ForbiddenError, GuestError, NotFoundError
from fireyard.store.lifecycle import sandboxes

_LAST_PORT = 65_535


async def has_token(services: Services, request: PortRequest) -> bool:
    bearer = await tokens.find_bearer(services, "traffic", request.traffic_token)
    return bearer is not None and bearer[1] == request.sandbox_id and request.port <= _LAST_PORT


async def is_public(services: Services, request: PortRequest) -> bool:
    """False if it is none of E2B's business. The interpreter runs code, so it is never public."""
    sandbox = await sandboxes.find(services.database, request.sandbox_id)
    if sandbox is None or sandbox.e2b is None or request.port > _LAST_PORT:
        return False
    if sandbox.e2b.is_public and request.port != INTERPRETER_PORT:
        return True
    detail = f"This port is private. Send the sandbox's token in {TRAFFIC_TOKEN_HEADER}."
    raise ForbiddenError(Code.FORBIDDEN, detail)


async def reach(services: Services, sandbox_id: str) -> Guest:
    sandbox = await sandboxes.find(services.database, sandbox_id)
    if sandbox is None or sandbox.e2b is None:
        return await services.guests.reach(await services.executor.get(sandbox_id))
    try:
        return await clock.reach(services, sandbox)
    except (NotFoundError, ConflictError) as error:
        detail = f"A running sandbox was not found. {error.detail}"
        raise GuestError(error.code, detail) from error
