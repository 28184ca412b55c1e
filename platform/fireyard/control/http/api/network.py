"""An organisation's bounds on its sandboxes' networks, and what the gateways decided."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from fireyard.control.egress.organisation_policies import change_network_policies
from fireyard.control.http.shared.dependencies import AnAdmin, TheCaller, TheServices
from fireyard.control.http.shared.queries import NumberedQuery, page
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.control.tenancy.lookup import find_organisation
from fireyard.model.errors import UnavailableError
from fireyard.model.fields import Name, Page
from fireyard.model.network import EgressDecision, SetOrganisationNetwork
from fireyard.model.tenancy import Organisation
from fireyard.store.egress import decisions

router = APIRouter(prefix="/v1", tags=["network"])


class DecisionQuery(NumberedQuery):
    allowed: bool | None = Field(None, description="Only those that were allowed, or refused.")


@router.patch("/organisations/{name}/network")
async def change_organisation_network(
    services: TheServices, caller: AnAdmin, name: Name, changes: SetOrganisationNetwork
) -> Organisation:
    """A new ceiling binds running sandboxes too, and cuts the flows that it does not allow."""
    organisation = await find_organisation(services.database, caller, name)
    return await change_network_policies(services.database, services.egress, organisation, changes)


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
