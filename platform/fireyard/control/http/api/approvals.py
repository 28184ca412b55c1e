"""Routes that list and answer the requests that gateways hold."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from fireyard.control.http.shared.dependencies import AUDITED, TheCaller, TheServices
from fireyard.control.http.shared.queries import NewestFirstQuery, cursor_after, page
from fireyard.model.approvals import AnswerApproval, Approval
from fireyard.model.fields import Name, Page
from fireyard.store.egress import approvals

router = APIRouter(prefix="/v1/approvals", tags=["approvals"], dependencies=[AUDITED])


class ApprovalQuery(NewestFirstQuery):
    """The filters for listing approvals."""

    sandbox: Name | None = None
    include_closed: bool = Field(False, description="Also list approvals that are not pending.")


@router.get("")
async def list_approvals(
    services: TheServices, caller: TheCaller, query: Annotated[ApprovalQuery, Query()]
) -> Page[Approval]:
    """List the requests that are waiting for an answer, newest first."""
    only_pending, limit = not query.include_closed, query.limit
    found = await approvals.list_visible(
        services.database, caller, only_pending, query.sandbox, query.before, limit + 1
    )
    return page(found, limit, lambda last: cursor_after(last.created_at, last.id))


@router.get("/{approval_id}")
async def show_approval(services: TheServices, caller: TheCaller, approval_id: Name) -> Approval:
    """Get an approval."""
    return await services.approvals.get(caller, approval_id)


@router.post("/{approval_id}")
async def answer_approval(
    services: TheServices, caller: TheCaller, approval_id: Name, answer: AnswerApproval
) -> Approval:
    """Allow or deny a held request. This needs an admin key, or a key with `can_approve`.

    An allowance succeeds once the gateway has released the request. If the request is no longer
    held, the response is 409 `approval_closed`.
    """
    return await services.approvals.answer(caller, approval_id, answer)
