"""An organisation's bounds on its sandboxes' networks, and what the gateways decided."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from fireyard.control.egress.enforcement import require_within
from fireyard.control.http.api.tenancy import find_organisation
from fireyard.control.http.shared.dependencies import AnAdmin, Bearer, TheCaller, TheServices
from fireyard.control.http.shared.queries import NumberedQuery, page
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.model.errors import UnavailableError
from fireyard.model.fields import Name, Page
from fireyard.model.gateway import DECISIONS_PATH, DecisionBatch
from fireyard.model.network import EgressDecision, SetOrganisationNetwork
from fireyard.model.tenancy import Organisation
from fireyard.store.egress import decisions
from fireyard.store.tenancy import organisations

router = APIRouter(prefix="/v1", tags=["network"])
for_workers = APIRouter(include_in_schema=False)


class DecisionQuery(NumberedQuery):
    allowed: bool | None = Field(None, description="Only those that were allowed, or refused.")


@router.patch("/organisations/{name}/network")
async def change_organisation_network(
    services: TheServices, caller: AnAdmin, name: Name, changes: SetOrganisationNetwork
) -> Organisation:
    """A new ceiling binds running sandboxes too, and cuts the flows that it does not allow."""
    organisation = await find_organisation(services, caller, name)
    default, ceiling = organisation.network_default, organisation.network_ceiling
    if "default" in changes.model_fields_set:
        default = changes.default.policy if changes.default else None
    if "ceiling" in changes.model_fields_set:
        ceiling = changes.ceiling.policy if changes.ceiling else None
    if changes.default and default:
        require_within(ceiling, default, "default")
    changed = await organisations.change_network(services.database, organisation.name, changes)
    await services.egress.spread(changed.id)
    return changed


@router.get("/sandboxes/{sandbox_id}/egress")
async def list_egress_decisions(
    services: TheServices,
    caller: TheCaller,
    sandbox_id: str,
    query: Annotated[DecisionQuery, Query()],
) -> Page[EgressDecision]:
    """Oldest first. They can be read for as long as a deleted sandbox is remembered."""
    sandbox = await find_sandbox(
        services.database, caller, sandbox_id, or_deleted=True, as_operator=True
    )
    if query.cursor is None:
        with suppress(UnavailableError):  # Then its last few seconds come later.
            await services.workers.deliver_decisions(sandbox)
    found = await decisions.list_after(
        services.database, sandbox.id, query.allowed, query.cursor or 0, query.limit + 1
    )
    listed = page(found, query.limit, lambda numbered: str(numbered.number))
    return Page(items=[item.decision for item in listed.items], next_cursor=listed.next_cursor)


@for_workers.post(DECISIONS_PATH, status_code=204)
async def record_decisions(services: TheServices, bearer: Bearer, batch: DecisionBatch) -> None:
    await services.worker_identity.require(bearer.credentials if bearer else "", batch.host)
    await decisions.record(services.database, batch)
