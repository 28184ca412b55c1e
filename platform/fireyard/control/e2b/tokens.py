"""Tokens that stand for an API key, for one purpose and one thing. They die with the key."""

import hmac
import re
from typing import Literal

from fireyard.control.api.dependencies import admit
from fireyard.control.services import Services
from fireyard.model.errors import AuthenticationError, Code
from fireyard.store import keys
from fireyard.store.keys import Caller

Purpose = Literal["sandbox", "traffic", "volume", "upload"]

_TOKEN = re.compile(r"fy1\.([a-z0-9]{1,128})\.([a-z0-9]{1,64})\.[0-9a-f]{64}")


def issue(services: Services, purpose: Purpose, subject: str, key_id: str) -> str:
    return f"fy1.{subject}.{key_id}.{services.secrets.digest('e2b', purpose, subject, key_id)}"


async def find_bearer(
    services: Services, purpose: Purpose, token: str
) -> tuple[Caller, str] | None:
    """Whose key it stands for, and what it is for."""
    parts = _TOKEN.fullmatch(token)
    if not (parts and hmac.compare_digest(token, issue(services, purpose, parts[1], parts[2]))):
        return None
    caller = await keys.find_caller(services.database, parts[2])
    return (caller, parts[1]) if caller else None


async def redeem(services: Services, purpose: Purpose, token: str) -> tuple[Caller, str]:
    if found := await find_bearer(services, purpose, token):
        return admit(services, found[0]), found[1]
    detail = f"The {purpose}'s token is missing or wrong, or its API key was revoked."
    raise AuthenticationError(Code.UNAUTHENTICATED, detail)
