"""Signed URLs for files. A client signs with its sandbox's token, and names no sandbox."""

import asyncio
import base64
import hashlib
import hmac
import time
from typing import Literal

from fireyard.control.http.e2b.common import tokens
from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.errors import AuthenticationError, Code, RateLimitError
from fireyard.store.e2b.tokens import list_latest

# Anyone can make us search, so the searches take turns, and most end among the newest tokens.
_searching = asyncio.Lock()
_room_to_wait = asyncio.Semaphore(8)
_FIRST_TRIED = 100
_BETWEEN_PAUSES = 200


async def find_signer(
    services: Services,
    sandbox_id: str | None,
    signature: str,
    signed: tuple[str, Literal["read", "write"], str],
    expiry: int | None,
) -> str:
    """The token that signed that path, operation and user."""
    if expiry is not None and expiry < time.time():
        raise AuthenticationError(Code.UNAUTHENTICATED, "signature is already expired")
    # A link that was copied without its escapes has a space for each plus.
    given = signature.replace(" ", "+").encode(errors="replace")

    async def search(most: int) -> str | None:
        for count, pair in enumerate(await list_latest(services.database, sandbox_id, most), 1):
            token = tokens.issue(services, "sandbox", *pair)
            parts = [*signed, token, *([] if expiry is None else [str(expiry)])]
            digest = hashlib.sha256(":".join(parts).encode()).digest()
            if hmac.compare_digest(given, b"v1_" + base64.b64encode(digest).rstrip(b"=")):
                return token
            if count % _BETWEEN_PAUSES == 0:
                await asyncio.sleep(0)
        return None

    if not (found := await search(_FIRST_TRIED)) and sandbox_id is None:
        if _room_to_wait.locked():
            raise RateLimitError(Code.RATE_LIMITED, "Too many signatures are being looked up.")
        async with _room_to_wait, _searching:
            found = await search(limits.SIGNING_TOKENS)
    if found is None:
        raise AuthenticationError(Code.UNAUTHENTICATED, "The signature is no running sandbox's.")
    return found
