"""Signed file URLs. A client signs with its sandbox's token, and the URL may name no sandbox."""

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

# Anyone can trigger a search, so full searches run one at a time. Most match a recent token.
_searching = asyncio.Lock()
_queue_slots = asyncio.Semaphore(8)
_RECENT_TOKENS = 100
_TOKENS_PER_YIELD = 200


async def find_signer(
    services: Services,
    sandbox_id: str | None,
    signature: str,
    signed: tuple[str, Literal["read", "write"], str],
    expiry: int | None,
) -> str:
    """Return the access token that signed a path, operation and user."""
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
            if count % _TOKENS_PER_YIELD == 0:
                await asyncio.sleep(0)
        return None

    if not (found := await search(_RECENT_TOKENS)) and sandbox_id is None:
        if _queue_slots.locked():
            detail = "Too many signatures are being looked up. Retry in a few seconds."
            raise RateLimitError(Code.RATE_LIMITED, detail)
        async with _queue_slots, _searching:
            found = await search(limits.SIGNING_TOKENS)
    if found is None:
        detail = "The signature does not match any running sandbox. Create a new signed URL."
        raise AuthenticationError(Code.UNAUTHENTICATED, detail)
    return found
