"""Audit log entries for requests that change something."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import quote

from fastapi import Request
from fastapi.exceptions import RequestValidationError

from fireyard.model import limits
from fireyard.model.errors import Code, FireyardError, UnavailableError
from fireyard.model.ids import redact_api_keys
from fireyard.serving import logs
from fireyard.store.database import Database
from fireyard.store.tenancy import audit
from fireyard.store.tenancy.keys import Caller


@asynccontextmanager
async def audited(
    database: Database, caller: Caller, request: Request, with_body: bool
) -> AsyncIterator[None]:
    """Audit a request and its outcome. GET and HEAD requests are not audited."""
    if request.method in ("GET", "HEAD") or hasattr(request.state, "is_audited"):
        yield
        return
    request.state.is_audited = True
    body = (await request.body()).decode(errors="replace") if with_body else None
    action = request.scope["endpoint"].__name__
    async with audited_as(database, caller, action, quote(request.scope["path"]), body):
        yield


@asynccontextmanager
async def audited_as(
    database: Database, caller: Caller, action: str, path: str, body: str | None = None
) -> AsyncIterator[None]:
    """Write an audit entry for `action` before the block, and add the outcome afterwards."""
    number = await audit.begin(
        database, caller, logs.request_id(), action, _storable(path), body and _storable(body)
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


def _storable(text: str) -> str:
    """Redact API keys and truncate.

    A database trigger also redacts keys, but PostgreSQL may log a statement before triggers run.
    """
    kept = redact_api_keys(text)[: limits.AUDITED_BODY_CHARACTERS]
    return kept.replace("\0", "\N{REPLACEMENT CHARACTER}")
