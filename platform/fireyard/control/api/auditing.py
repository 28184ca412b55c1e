from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import quote

from fastapi import Request
from fastapi.exceptions import RequestValidationError

from fireyard.model import limits
from fireyard.model.errors import Code, FireyardError, UnavailableError
from fireyard.serving import logs
from fireyard.store import audit
from fireyard.store.database import Database
from fireyard.store.keys import Caller


@asynccontextmanager
async def audited(
    database: Database, caller: Caller, request: Request, with_body: bool
) -> AsyncIterator[None]:
    """Record a request that would change something, and then how it ended."""
    if request.method in ("GET", "HEAD") or hasattr(request.state, "is_audited"):
        yield
        return
    request.state.is_audited = True
    most = limits.AUDITED_BODY_CHARACTERS
    body = (await request.body()).decode(errors="replace") if with_body else None
    number = await audit.begin(
        *(database, caller, logs.request_id(), request.scope["endpoint"].__name__),
        quote(request.scope["path"])[:most],
        body and body[:most].replace("\0", "\N{REPLACEMENT CHARACTER}"),
    )
    outcome: str = Code.INTERNAL
    try:
        yield
        outcome = "done"
    except (FireyardError, RequestValidationError) as error:
        outcome = getattr(error, "code", Code.INVALID_REQUEST)
        raise
    finally:
        with suppress(UnavailableError):
            await audit.finish(database, number, outcome)
