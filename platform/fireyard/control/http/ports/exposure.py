"""Exposing a port, and which ports may be public."""

from fireyard.model import limits
from fireyard.model.errors import Code, InvalidRequestError
from fireyard.model.ports import ExposePort
from fireyard.store.database import Database
from fireyard.store.lifecycle import ports

INTERPRETER_PORT = 49999


def may_be_public(port: int) -> bool:
    """Return False for the code interpreter's port, which runs any code that it receives."""
    return port != INTERPRETER_PORT


async def expose(
    database: Database, sandbox_id: str, port: int, request: ExposePort, key_id: str
) -> ports.PortRow:
    """Expose a port. A port that is already exposed keeps its token."""
    if request.public and not may_be_public(port):
        detail = (
            f"Port {port} cannot be public, because the code interpreter on it runs any code that "
            "it is sent. Expose the port without `public`, and send its token."
        )
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "public")
    exposed = await ports.expose(
        database, sandbox_id, port, request.public, request.keep_host, key_id
    )
    if exposed:
        return exposed
    detail = f"The sandbox exposes {limits.EXPOSED_PORTS} ports, the limit. Close a port first."
    raise InvalidRequestError(Code.INVALID_REQUEST, detail, "port")
