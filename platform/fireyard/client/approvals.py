"""Requests that are held until a person answers."""

from collections.abc import AsyncGenerator

from fireyard.client.transport import Call, Transport, segment
from fireyard.model.approvals import Approval


class AsyncApprovals:
    """The requests that match a policy's `ask`. Use `Client.approvals`.

    Answering needs an admin's key, or a key with `can_approve`. An answer raises `ConflictError`
    (`approval_closed`) if the request is no longer held.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def list(
        self, *, sandbox: str | None = None, include_closed: bool = False
    ) -> AsyncGenerator[Approval, None]:
        """Yield the pending approvals, newest first."""
        query = {"sandbox": sandbox, "include_closed": include_closed}
        return self._transport.each(Approval, "/v1/approvals", **query)

    async def get(self, approval_id: str) -> Approval:
        """Return an approval, whether or not it is pending."""
        return await self._transport.fetch(Approval, Call("GET", _path(approval_id)))

    async def allow(self, approval_id: str, *, remember: bool = False) -> Approval:
        """Send a held request.

        With `remember`, the sandbox's later requests with the same method, host and path are sent
        without asking, whatever their query and body.
        """
        call = Call("POST", _path(approval_id), json={"allow": True, "remember": remember})
        return await self._transport.fetch(Approval, call)

    async def deny(self, approval_id: str) -> Approval:
        """Drop a held request. The sandbox gets a 403 response."""
        call = Call("POST", _path(approval_id), json={"allow": False})
        return await self._transport.fetch(Approval, call)


def _path(approval_id: str) -> str:
    return f"/v1/approvals/{segment(approval_id)}"
