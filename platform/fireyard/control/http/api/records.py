"""Routes for a sandbox's events, the audit log, usage and demand."""

from datetime import timedelta
from typing import Annotated, Self

from fastapi import APIRouter, Query
from pydantic import Field, model_validator

from fireyard.control.http.shared.dependencies import AnAdmin, AnOperator, TheCaller, TheServices
from fireyard.control.http.shared.queries import (
    LAST_NUMBER,
    Limit,
    NumberedQuery,
    PageQuery,
    QueryString,
    page,
    require_past,
)
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.control.tenancy.lookup import find_organisation
from fireyard.model import limits
from fireyard.model.fields import Name, Page, Time
from fireyard.model.records import AuditEntry, Demand, SandboxEvent, Usage
from fireyard.store.database import Database
from fireyard.store.lifecycle import events
from fireyard.store.tenancy import audit, meters, organisations

router = APIRouter(prefix="/v1", tags=["operations"])


class AuditQuery(NumberedQuery):
    """The filters for listing audit entries."""

    key: Name | None = Field(None, description="List only the actions of the key with this id.")


class PeriodQuery(QueryString):
    """The period to report."""

    since: Time | None = Field(None, description="Defaults to the earliest record.")
    until: Time | None = Field(None, description="Defaults to the current time.")

    @model_validator(mode="after")
    def _check_period(self) -> Self:
        if self.since and self.until and self.until < self.since:
            raise ValueError("`until` is before `since`")
        return self


class UsageQuery(PeriodQuery):
    """The organisation and the period to report."""

    organisation: Name | None = Field(None, description="Operators only. Defaults to your own.")


class AllUsageQuery(PageQuery, PeriodQuery):
    """The period to report, and the page of organisations."""


class DemandQuery(PeriodQuery):
    """The period to report, and the page of minutes."""

    since: Time
    cursor: Time | None = None
    limit: Limit = limits.PAGE_ITEMS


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
    return await _usage_of(services.database, organisation.name, query)


@router.get("/usage/organisations")
async def list_usage(
    services: TheServices, _: AnOperator, query: Annotated[AllUsageQuery, Query()]
) -> Page[Usage]:
    """List every organisation's usage in a period, by name."""
    found = await organisations.list_after(services.database, query.cursor or "", query.limit + 1)
    listed = page(found, query.limit, lambda organisation: organisation.name)
    items = [await _usage_of(services.database, owner.name, query) for owner in listed.items]
    return Page(items=items, next_cursor=listed.next_cursor)


@router.get("/fleet/demand")
async def list_demand(
    services: TheServices, _: AnOperator, query: Annotated[DemandQuery, Query()]
) -> Page[Demand]:
    """List the number and memory of all sandboxes at each minute of a period, oldest first."""
    require_past(services.clock, query.since)
    since = query.cursor + timedelta(minutes=1) if query.cursor else query.since
    retention = services.settings.usage_retention_seconds
    found = await meters.list_demand(
        services.database, since, query.until, retention, query.limit + 1
    )
    return page(found, query.limit, lambda demand: demand.time.isoformat())


async def _usage_of(database: Database, organisation: str, period: PeriodQuery) -> Usage:
    usage = await meters.between(database, organisation, period.since, period.until)
    assert usage is not None, "organisations are never removed"
    return usage
