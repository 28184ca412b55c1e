"""Routes for what sandboxes use now, and for how well the platform serves them."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from fireyard.control.http.shared.dependencies import AnOperator, TheActions, TheCaller, TheServices
from fireyard.control.http.shared.queries import Limit, QueryString
from fireyard.control.oversight.top import TopQuestion
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.control.tenancy.lookup import find_organisation
from fireyard.model.fields import Name
from fireyard.model.load import (
    DEFAULT_LOAD_SECONDS,
    Grouping,
    LoadSeconds,
    Ranking,
    SandboxMetrics,
    Top,
)
from fireyard.model.objectives import Objectives

router = APIRouter(prefix="/v1", tags=["operations"])


class LoadQuery(QueryString):
    """The period to measure."""

    seconds: LoadSeconds = DEFAULT_LOAD_SECONDS


class TopQuery(LoadQuery):
    """How to group, sort and filter the figures."""

    by: Grouping = "sandbox"
    sort: Ranking = Field("cpu", description="`disk` and `network` sort by traffic.")
    host: Name | None = Field(None, description="Measure only this host.")
    organisation: Name | None = Field(None, description="Measure only this organisation.")
    limit: Limit = 20


@router.get("/sandboxes/{sandbox_id}/metrics")
async def show_sandbox_metrics(
    services: TheServices, caller: TheCaller, sandbox_id: str, query: Annotated[LoadQuery, Query()]
) -> SandboxMetrics:
    """Get a sandbox's current CPU, memory, disk and network use. This is not activity."""
    sandbox = await find_sandbox(services.database, caller, sandbox_id, as_operator=True)
    return await services.load_meter.measure(sandbox, query.seconds)


@router.get("/fleet/top")
async def show_top(
    services: TheServices,
    actions: TheActions,
    operator: AnOperator,
    query: Annotated[TopQuery, Query()],
) -> Top:
    """Get the hosts, tenants or sandboxes that use the most now."""
    if query.organisation:
        await find_organisation(services.database, operator, query.organisation)
    hosts = [await actions.find_host(query.host)] if query.host else None
    question = TopQuestion(query.by, query.sort, query.organisation, query.seconds, query.limit)
    return await services.load_meter.top(hosts or await services.scheduler.list_hosts(), question)


@router.get("/fleet/objectives")
async def show_objectives(services: TheServices, _: AnOperator) -> Objectives:
    """Get the service level objectives, with what is left of their error budgets."""
    return await services.objective_log.report()
