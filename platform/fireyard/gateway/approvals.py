"""Waiting for a person's answer to a held request.

Only the task that holds a request can send it, and only once. The control plane has no copy, so
nothing that ends the task, such as a restart or a suspend, can lead to the request being sent.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

from cachetools import LRUCache

from fireyard.gateway.control_client import ControlUnavailableError, SandboxLink, new_nonce
from fireyard.gateway.denial import DenialError
from fireyard.model import limits
from fireyard.model.gateway import APPROVALS_PATH, ApprovalOutcome, ApprovalPoll, HeldRequest
from fireyard.model.ids import new_id

_POLL_SECONDS = 0.5
_CACHED_SCOPES = 256
# The control plane decides when an approval expires. This covers a control plane that is down.
_GRACE_SECONDS = 5
_DENIALS = {
    "denied": "a person denied the request",
    "expired": "nobody answered in time",
    "abandoned": "the control plane lost touch with the gateway",
}


class SandboxApprovals:
    """One sandbox's held requests, and the requests that it may always send."""

    def __init__(self, link: SandboxLink) -> None:
        self._link = link
        self._held = 0
        self._remembered: LRUCache[str, str] = LRUCache(_CACHED_SCOPES)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Count a held request for the block, or raise `DenialError` at the limit."""
        if self._held >= limits.HELD_PER_SANDBOX:
            raise _too_many()
        self._held += 1
        try:
            yield
        finally:
            self._held -= 1

    def find_cached(self, scope: str) -> str | None:
        """Return the id of an approval that is known to allow every request of this scope."""
        return self._remembered.get(scope)

    async def find_remembered(self, scope: str) -> str | None:
        """Like `find_cached`, but ask the control plane."""
        try:
            outcome = await self._poll(ApprovalPoll(nonce=new_nonce(), scope=scope))
        except ControlUnavailableError:
            rule = "the request needs an approval, and the control plane did not answer. Retry"
            raise DenialError(rule, HTTPStatus.SERVICE_UNAVAILABLE, retry_after=1) from None
        return outcome.approval_id

    async def await_approval(
        self, scope: str, request: HeldRequest, has_client_left: Callable[[], bool]
    ) -> str:
        """Return the approval's id once the request is allowed. Otherwise raise `DenialError`."""
        approval_id, status = new_id(), None
        with suppress(TimeoutError):
            async with asyncio.timeout(request.seconds + _GRACE_SECONDS):
                while status in (None, "pending"):
                    if has_client_left():
                        raise DenialError(f"{request.rule}, and the client stopped waiting")
                    poll = ApprovalPoll(
                        nonce=new_nonce(),
                        scope=scope,
                        approval_id=approval_id,
                        request=None if status else request,
                    )
                    with suppress(ControlUnavailableError):
                        status = (await self._poll(poll)).status
                    await asyncio.sleep(_POLL_SECONDS if status in (None, "pending") else 0)
        if status == "allowed":
            return approval_id
        if status == "too_many":
            raise _too_many()
        cause = _DENIALS.get(str(status), _DENIALS["expired"])
        raise DenialError(f"{request.rule}, and {cause} (approval {approval_id})")

    async def _poll(self, poll: ApprovalPoll) -> ApprovalOutcome:
        outcome = await self._link.ask(APPROVALS_PATH, poll, ApprovalOutcome)
        if outcome.is_remembered and outcome.approval_id:
            self._remembered[poll.scope] = outcome.approval_id
        return outcome


def _too_many() -> DenialError:
    rule = (
        f"too many requests are waiting for approval: the limits are {limits.HELD_PER_SANDBOX} for "
        f"a sandbox and {limits.HELD_PER_ORGANISATION} for an organisation"
    )
    return DenialError(rule, HTTPStatus.TOO_MANY_REQUESTS, retry_after=10)
