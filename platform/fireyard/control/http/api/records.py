"""Routes for a sandbox's events, the audit log and usage."""

from typing import Annotated, Self

from fastapi import APIRouter, Query
from pydantic import AwareDatetime, Field, model_validator

from fireyard.control.http.shared.dependencies import AnAdmin, TheCaller, TheServices
from fireyard.control.http.shared.queries import LAST_NUMBER, NumberedQuery, QueryString, page
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.control.tenancy.lookup import find_organisation
from fireyard.model.fields import Name, Page
from fireyard.model.records import AuditEntry, SandboxEvent, Usage
from fireyard.store.lifecycle import events
from fireyard.store.tenancy import audit, meters

router = APIRouter(prefix="/v1", tags=["operations"])


class AuditQuery(NumberedQuery):
    """The filters for listing audit entries."""

    key: Name | None = Field(None, description="List only the actions of the key with this id.")


class UsageQuery(QueryString):
    """The organisation and the period to report."""

    organisation: Name | None = Field(None, description="Operators only. Defaults to your own.")
    since: AwareDatetime | None = Field(None, description="Defaults to the earliest record.")
    until: AwareDatetime | None = Field(None, description="Defaults to the current time.")

    @model_validator(mode="after")
    def _check_period(self) -> Self:
        if any(time and not 2000 <= time.year < 3000 for time in (self.since, self.until)):
            raise ValueError("a time must be in the years 2000 to 2999")
        if self.since and self.until and self.until < self.since:
            raise ValueError("`until` is before `since`")
        return self


@router.get("/sandboxes/{sandbox_id}/events")
async def list_sandbox_events(
    services: TheServices,
    caller: TheCaller,
    sandbox_id: str,
    query: Annotated[NumberedQuery, Query()],
) -> Page[SandboxEvent]:
    """List a sandbox's events, newest first.

    A deleted sandbox's events stay available for as long as its record is kept.
    """
    sandbox = await find_sandbox(
        services.database, caller, sandbox_id, or_deleted=True, as_operator=True
    )
    found = await events.list_before(
        services.database, sandbox.id, query.cursor or LAST_NUMBER, query.limit + 1
    )
    listed = page(found, query.limit, lambda event: str(event.number))
    return Page(items=list(listed.items), next_cursor=listed.next_cursor)


@router.get("/audit")
async def list_audit_entries(
    services: TheServices, caller: AnAdmin, query: Annotated[AuditQuery, Query()]
) -> Page[AuditEntry]:
    """List audit entries, newest first.

    An admin sees the actions of the organisation's keys. An operator sees every entry.
    """
    within = None if caller.is_operator else caller.organisation_id
    found = await audit.list_before(
        services.database, within, query.key, query.cursor or LAST_NUMBER, query.limit + 1
    )
    listed = page(found, query.limit, lambda entry: str(entry.number))
    return Page(items=list(listed.items), next_cursor=listed.next_cursor)


@router.get("/usage")
async def show_usage(
    services: TheServices, caller: AnAdmin, query: Annotated[UsageQuery, Query()]
) -> Usage:
    """Get an organisation's usage in a period.

    `since` and `until` are rounded up to a whole minute, but never past the current time.
    """
    organisation = await find_organisation(services.database, caller, query.organisation)
    usage = await meters.between(services.database, organisation.name, query.since, query.until)
    assert usage is not None, "organisations are never removed"
    return usage
