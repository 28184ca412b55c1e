"""E2B's access rules for ports: open to anyone, or only with the sandbox's traffic token."""

from fireyard.control.guest.client import Guest
from fireyard.control.http.e2b.common import timeouts, tokens
from fireyard.control.http.e2b.common.wire import PORT_HEADERS
from fireyard.control.http.ports.addressing import PortRequest
from fireyard.control.http.ports.exposure import may_be_public
from fireyard.control.wiring import Services
from fireyard.model.e2b import TRAFFIC_TOKEN_HEADER
from fireyard.model.errors import Code, ConflictError, ForbiddenError, GuestError, NotFoundError
from fireyard.store.lifecycle import sandboxes
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_LAST_PORT = 65_535


class E2bPorts:
    """The `PortExtension` for E2B's clients, which reach ports without exposing them first."""

    headers = PORT_HEADERS

    async def admits(self, services: Services, request: PortRequest, is_exposed: bool) -> bool:
        """Admit a request that has the traffic token, or that is for a public E2B sandbox."""
        return await _has_token(services, request) or (
            not is_exposed and await _is_public(services, request)
        )

    async def reach(self, services: Services, sandbox_id: str) -> Guest | None:
        """Return an E2B sandbox's guest. Clients match on the error's status and first words."""
        sandbox = await sandboxes.find(services.database, sandbox_id)
        if sandbox is None or sandbox.e2b is None:
            return None
        try:
            return await timeouts.reach(services, sandbox)
        except (NotFoundError, ConflictError) as error:
            detail = f"A running sandbox was not found. {error.detail}"
            raise GuestError(error.code, detail) from error

    def host_mask(self, sandbox: SandboxRow) -> str | None:
        """Return the sandbox's `maskRequestHost` option."""
        return sandbox.e2b.host_mask if sandbox.e2b else None

    async def require_time_left(self, services: Services, sandbox: SandboxRow) -> None:
        """Raise if the sandbox's E2B timeout has passed."""
        await timeouts.require_time_left(services, sandbox)


async def _has_token(services: Services, request: PortRequest) -> bool:
    token = request.header(TRAFFIC_TOKEN_HEADER).decode("latin-1")
    bearer = await tokens.find_token_owner(services, "traffic", token)
    if bearer is None or bearer[1] != request.sandbox_id or request.port > _LAST_PORT:
        return False
    services.request_log.count(bearer[0].id, request.sandbox_id, "reach_port", has_failed=False)
    return True


async def _is_public(services: Services, request: PortRequest) -> bool:
    """Return whether an E2B sandbox's port is public, or False for any other sandbox.

    A private port of an E2B sandbox raises an error that names E2B's token header.
    """
    sandbox = await sandboxes.find(services.database, request.sandbox_id)
    if sandbox is None or sandbox.e2b is None or request.port > _LAST_PORT:
        return False
    if sandbox.e2b.is_public and may_be_public(request.port):
        return True
    detail = f"This port is private. Send the sandbox's token in {TRAFFIC_TOKEN_HEADER}."
    raise ForbiddenError(Code.FORBIDDEN, detail)
