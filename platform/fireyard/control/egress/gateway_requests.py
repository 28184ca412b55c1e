"""Authenticating a gateway's request about one sandbox.

Requests and replies are encrypted with a key for one generation of one sandbox. The key proves
which sandbox the gateway speaks for, and protects values on a link that may be plain HTTP.
"""

from cryptography.fernet import Fernet, InvalidToken

from fireyard.control.runtime.admission import current_request
from fireyard.control.secrets.platform_secrets import PlatformSecrets
from fireyard.model.errors import AuthenticationError, Code
from fireyard.model.ids import is_id
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.lifecycle import sandboxes
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_REQUEST_LIFETIME_SECONDS = 120


async def authenticate_gateway(
    database: Database, secrets: PlatformSecrets, sandbox_id: str, encrypted: bytes
) -> tuple[SandboxRow, Fernet, bytes]:
    """Return the sandbox, the cipher of its current generation, and the decrypted request."""
    sandbox = await sandboxes.find(database, sandbox_id) if is_id(sandbox_id) else None
    rejection = AuthenticationError(
        Code.UNAUTHENTICATED, "The request is not from the gateway of a running sandbox."
    )
    if sandbox is None or sandbox.state == State.DELETED or not sandbox.holds_host:
        raise rejection
    cipher = Fernet(secrets.gateway_key(sandbox.id, sandbox.generation))
    try:
        decrypted = cipher.decrypt(encrypted, ttl=_REQUEST_LIFETIME_SECONDS)
    except InvalidToken:
        raise rejection from None
    current_request().charge_to(f"(gateways of {sandbox.organisation_id})")
    return sandbox, cipher, decrypted
