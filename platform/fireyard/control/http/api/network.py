"""Routes for an organisation's network policies and the gateways' egress decisions."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from fireyard.control.egress.organisation_policies import change_network_policies
from fireyard.control.http.shared.dependencies import AnAdmin, TheCaller, TheServices
from fireyard.control.http.shared.queries import NumberedQuery, page
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.control.tenancy.lookup import find_organisation
from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.errors import UnavailableError
from fireyard.model.fields import Name, Page
from fireyard.model.network import EgressDecision, NetworkPolicy, SetOrganisationNetwork
from fireyard.model.policy_suggestion import suggest_policy
from fireyard.model.tenancy import Organisation
from fireyard.store.egress import decisions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

router = APIRouter(prefix="/v1", tags=["network"])


class DecisionQuery(NumberedQuery):
    """The filters for listing egress decisions."""

    allowed: bool | None = Field(None, description="List only allowed, or only denied, traffic.")


@router.patch("/organisations/{name}/network")
async def change_organisation_network(
    services: TheServices, caller: AnAdmin, name: Name, changes: SetOrganisationNetwork
) -> Organisation:
    """Change an organisation's default or maximum network policy.

    A new maximum (`ceiling`) also applies to running sandboxes, and closes the connections that it
    does not allow.
    """
    organisation = await find_organisation(services.database, caller, name)
    return await change_network_policies(
        services.database, services.egress, organisation, changes, caller.id
    )


@router.get("/sandboxes/{sandbox_id}/egress")
async def list_egress_decisions(
    services: TheServices,
    caller: TheCaller,
    sandbox_id: str,
    query: Annotated[DecisionQuery, Query()],
) -> Page[EgressDecision]:
    """List a sandbox's allowed and denied connections, oldest first.

    A deleted sandbox's decisions stay available for as long as its record is kept.
    """
    sandbox = await find_sandbox(
        services.database, caller, sandbox_id, or_deleted=True, as_operator=True
    )
    if query.cursor is None:
        await _collect_decisions(services, sandbox)
    found = await decisions.list_after(
        services.database, sandbox.id, query.allowed, query.cursor or 0, query.limit + 1
    )
    listed = page(found, query.limit, lambda numbered: str(numbered.number))
    return Page(items=[item.decision for item in listed.items], next_cursor=listed.next_cursor)


@router.get("/sandboxes/{sandbox_id}/egress/suggestion")
async def suggest_network_policy(
    services: TheServices, caller: TheCaller, sandbox_id: str
) -> NetworkPolicy:
    """Return the smallest policy that would have allowed all the traffic that a sandbox tried."""
    sandbox = await find_sandbox(services.database, caller, sandbox_id, or_deleted=True)
    await _collect_decisions(services, sandbox)
    found = await decisions.list_after(
        services.database, sandbox.id, None, 0, limits.KEPT_DECISIONS
    )
    tried = sorted((item.decision for item in found), key=lambda decision: decision.at)
    return await asyncio.to_thread(suggest_policy, tried, services.egress.checks.space)


async def _collect_decisions(services: Services, sandbox: SandboxRow) -> None:
    with suppress(UnavailableError):  # The worker delivers the newest decisions later.
        await services.workers.deliver_decisions(sandbox)
