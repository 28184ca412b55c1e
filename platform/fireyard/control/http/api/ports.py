"""Routes that expose and close a sandbox's ports."""

from typing import Annotated

from fastapi import APIRouter, Path

from fireyard.control.http.ports.addressing import port_url
from fireyard.control.http.ports.exposure import expose, may_be_public
from fireyard.control.http.shared.dependencies import TheCaller, TheSandbox, TheServices
from fireyard.control.wiring import Services
from fireyard.model.fields import Page
from fireyard.model.ports import PORT_HEADER, SANDBOX_HEADER, TOKEN_HEADER, ExposePort, PortInfo
from fireyard.store.lifecycle import ports

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}/ports", tags=["ports"])

Port = Annotated[int, Path(ge=1, le=65_535)]


@router.put("/{port}")
async def expose_port(
    services: TheServices,
    caller: TheCaller,
    sandbox: TheSandbox,
    port: Port,
    request: ExposePort | None = None,
) -> PortInfo:
    """Expose a sandbox's port. A port that is already exposed keeps its token."""
    exposed = await expose(services.database, sandbox.id, port, request or ExposePort(), caller.id)
    return _describe(services, exposed)


@router.get("")
async def list_ports(services: TheServices, sandbox: TheSandbox) -> Page[PortInfo]:
    """List a sandbox's exposed ports."""
    found = await ports.list_all(services.database, sandbox.id)
    return Page(items=[_describe(services, exposed) for exposed in found])


@router.delete("/{port}", status_code=204)
async def close_port(services: TheServices, sandbox: TheSandbox, port: Port) -> None:
    """Close a port. Its token stops working at once, and connections end within two heartbeats."""
    await ports.close(services.database, sandbox.id, port)


def _describe(services: Services, exposed: ports.PortRow) -> PortInfo:
    is_public = exposed.is_public and may_be_public(exposed.port)
    token = None if is_public else services.secrets.port_token(exposed.nonce)
    headers = {SANDBOX_HEADER: exposed.sandbox_id, PORT_HEADER: str(exposed.port)}
    return PortInfo(
        port=exposed.port,
        public=is_public,
        keep_host=exposed.keeps_host,
        url=port_url(services.settings.ports_url, exposed.sandbox_id, exposed.port),
        token=token,
        headers=headers | ({TOKEN_HEADER: token} if token else {}),
        created_at=exposed.created_at,
    )
