"""How an API other than the native one adds its own rules for reaching ports."""

from typing import Protocol

from fireyard.control.guest.client import Guest
from fireyard.control.http.ports.addressing import AddressHeaders, PortRequest
from fireyard.control.wiring import Services
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


class PortExtension(Protocol):
    """Another API's headers, access rules and timeouts. `RoutePorts` calls these hooks."""

    headers: AddressHeaders

    async def admits(self, services: Services, request: PortRequest, is_exposed: bool) -> bool:
        """Return whether this API admits the request. If not, the native rules decide."""

    async def reach(self, services: Services, sandbox_id: str) -> Guest | None:
        """Return the sandbox's guest, or None if this API does not manage the sandbox."""

    def host_mask(self, sandbox: SandboxRow) -> str | None:
        """Return the Host header that the sandbox's servers must receive, if one is set."""

    async def require_time_left(self, services: Services, sandbox: SandboxRow) -> None:
        """Raise if the sandbox has timed out. An open connection checks this repeatedly."""
