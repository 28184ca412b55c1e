"""Routes that trace an API key, and undo what the key has done."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from fireyard.control.http.shared.dependencies import AnAdmin, AnUnauditedAdmin, TheServices
from fireyard.control.http.shared.queries import Limit, QueryString, page, require_past
from fireyard.control.oversight.key_effects import describe
from fireyard.control.tenancy.lookup import find_key
from fireyard.control.wiring import Services
from fireyard.model.fields import Name, Page, Time
from fireyard.model.key_activity import KeyEffect, KeyRequests, TracedKey, UndoKey, UndoneEffect
from fireyard.model.tenancy import NameKey
from fireyard.store.oversight import key_effects, key_requests
from fireyard.store.tenancy.keys import Caller

router = APIRouter(prefix="/v1/keys", tags=["operations"])


class ActivityQuery(QueryString):
    """The period to report, and the page."""

    since: Time = Field(description="The earliest time at which the key may have leaked.")
    cursor: Annotated[str, Field(pattern=r"^[\w./:@-]+$", max_length=256)] | None = None
    limit: Limit = 100


@router.post("/find")
async def find_key_by_id_or_value(
    services: TheServices, caller: AnUnauditedAdmin, request: NameKey
) -> TracedKey:
    """Get an API key's details from its id or its value, even if the key is revoked."""
    key, settings = await find_key(services.database, caller, request.key), services.settings
    retention = min(settings.event_retention_seconds, settings.audit_retention_seconds)
    first = await key_effects.find_first_record(services.database, retention)
    return TracedKey(**vars(key), unrecorded_before=first if first > key.created_at else None)


@router.get("/{key_id}/requests")
async def list_key_requests(
    services: TheServices, caller: AnAdmin, key_id: Name, query: Annotated[ActivityQuery, Query()]
) -> Page[KeyRequests]:
    """Count the requests of a key, and of the keys that it created, by sandbox and route."""
    family = await _find_family(services, caller, key_id, query)
    key, sandbox, action, *_ = f"{query.cursor or ''}//".split("/")
    found = await key_requests.list_after(
        services.database, family, query.since, (key, sandbox, action), query.limit + 1
    )
    return page(
        found, query.limit, lambda last: f"{last.key_id}/{last.sandbox or ''}/{last.action}"
    )


@router.get("/{key_id}/effects")
async def list_key_effects(
    services: TheServices, caller: AnAdmin, key_id: Name, query: Annotated[ActivityQuery, Query()]
) -> Page[KeyEffect]:
    """List what a key, and the keys that it created, have done that is still in effect."""
    family = await _find_family(services, caller, key_id, query)
    found = await key_effects.list_after(
        services.database, family, query.since, query.cursor or "", query.limit + 1
    )
    listed = page(found, query.limit, lambda effect: effect.cursor)
    return Page(items=list(map(describe, listed.items)), next_cursor=listed.next_cursor)


@router.post("/{key_id}/undo")
async def undo_key(
    services: TheServices, caller: AnAdmin, key_id: Name, request: UndoKey
) -> Page[UndoneEffect]:
    """Revoke a key, and undo each of its effects that has a `remedy`. Safe to repeat.

    Nothing is deleted: the key's sandboxes are quarantined. The caller's own key is spared if the
    leaked key created it.
    """
    require_past(services.clock, request.since)
    key = await find_key(services.database, caller, key_id)
    await services.request_log.flush()
    return Page(items=await services.key_undoer.undo(caller, key.id, request.since))


async def _find_family(
    services: Services, caller: Caller, key_id: str, query: ActivityQuery
) -> list[str]:
    require_past(services.clock, query.since)
    key = await find_key(services.database, caller, key_id)
    await services.request_log.flush()
    return await key_effects.list_family(services.database, key.id, query.since, caller.id)
