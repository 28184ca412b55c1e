"""Tokens that act as an API key for one purpose and one subject, until the key is revoked."""

import hmac
import re
from typing import Literal

from fireyard.control.wiring import Services
from fireyard.model.errors import AuthenticationError, Code
from fireyard.store.tenancy import keys
from fireyard.store.tenancy.keys import Caller

Purpose = Literal["sandbox", "traffic", "volume", "upload"]

_TOKEN = re.compile(r"fy1\.([a-z0-9]{1,128})\.([a-z0-9]{1,64})\.[0-9a-f]{64}")


def issue(services: Services, purpose: Purpose, subject: str, key_id: str) -> str:
    """Return the token for a purpose, a subject and an API key."""
    return f"fy1.{subject}.{key_id}.{services.secrets.digest('e2b', purpose, subject, key_id)}"


async def find_token_owner(
    services: Services, purpose: Purpose, token: str
) -> tuple[Caller, str] | None:
    """Return a token's API key and subject, or None if the token is invalid or revoked."""
    try:
        subject, key_id = check(services, purpose, token)
    except AuthenticationError:
        return None
    caller = await keys.find_caller(services.database, key_id)
    return (caller, subject) if caller else None


async def redeem(services: Services, purpose: Purpose, token: str) -> tuple[Caller, str]:
    """Admit the request as the token's key, and return that key and the token's subject."""
    subject, key_id = check(services, purpose, token)
    return await services.callers.admit_key_id(key_id), subject


def check(services: Services, purpose: Purpose, token: str) -> tuple[str, str]:
    """Verify a token, and return its subject and key id. The key may have been revoked."""
    parts = _TOKEN.fullmatch(token)
    if parts and hmac.compare_digest(token, issue(services, purpose, parts[1], parts[2])):
        return parts[1], parts[2]
    raise AuthenticationError(Code.UNAUTHENTICATED, f"The {purpose}'s token is missing or wrong.")
