"""Creates that have `wait`: queue for quota and capacity, and clean up if the caller leaves."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.sources import Sources
from fireyard.control.scheduling.dispatcher import Dispatcher, Ticket
from fireyard.control.scheduling.rank import able_to_run, no_capacity_error
from fireyard.control.scheduling.scheduler import HOST_DECLINED, Scheduler
from fireyard.control.tenancy.callers import Callers
from fireyard.model import limits
from fireyard.model.errors import QUOTA_IS_FULL, Code, FireyardError, RateLimitError
from fireyard.model.ids import new_id
from fireyard.model.plurals import counted
from fireyard.model.sandboxes import CreateSandbox
from fireyard.serving.retry import retry
from fireyard.store.database import Database
from fireyard.store.fleet import waiting_creates
from fireyard.store.fleet.waiting_creates import Place
from fireyard.store.lifecycle import sandboxes, transitions
from fireyard.store.lifecycle.inserts import SandboxSource
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy import organisations
from fireyard.store.tenancy.keys import Caller

Attempt = Callable[[Caller, str | None, SandboxSource | None], Awaitable[SandboxRow]]
"""Creates with this idempotency key and source, and returns the sandbox, or a batch's first."""

_SKIP_SECONDS = 2


@dataclass(frozen=True)
class WaitingCreates:
    """Repeats a create, each time in its turn, until the create finds room."""

    database: Database
    callers: Callers
    sources: Sources
    scheduler: Scheduler
    dispatcher: Dispatcher
    executor: Executor

    async def create(
        self,
        caller: Caller,
        request: CreateSandbox,
        count: int,
        idempotency_key: str | None,
        attempt: Attempt,
        until_caller_leaves: Callable[[], Coroutine[Any, Any, None]],
    ) -> SandboxRow:
        """Return the result of `attempt`, waiting for room for up to `request.wait` seconds."""
        if not request.wait:
            return await attempt(caller, idempotency_key, None)
        deadline, key = time.monotonic() + request.wait, idempotency_key or new_id()
        source = await retry(  # Converting an image needs a host too.
            partial(self.sources.for_create, caller, request),
            when=lambda error: getattr(error, "code", None) in HOST_DECLINED,
            timeout=request.wait,
            interval=_SKIP_SECONDS,
        )
        place = Place(caller.organisation_id, caller.project_id, key, new_id(), count, source.size)
        is_queued = await self._join(place)
        has_left = asyncio.create_task(until_caller_leaves())
        try:
            with self.dispatcher.ticket_for(place.holder) as ticket:
                if await sandboxes.find_by_idempotency_key(self.database, place.project_id, key):
                    first = await attempt(caller, key, source)  # This finds the earlier result.
                    await waiting_creates.leave(self.database, place, keeps_place=False)
                    return first
                while True:
                    if is_queued:
                        await self._require_possible(caller, place)
                        await _wait_for_turn(ticket, has_left, deadline, request.wait)
                        caller = await self.callers.require_still_valid(caller)
                    try:
                        return await self._finish(
                            place, await attempt(caller, key, source), has_left
                        )
                    except FireyardError as error:
                        if not (error.code in HOST_DECLINED or _is_quota_full(error)):
                            raise
                        ticket.lacks = "quota" if _is_quota_full(error) else "capacity"
                    await waiting_creates.put_back(self.database, place, _SKIP_SECONDS * is_queued)
                    is_queued = True
        except FireyardError as error:
            # A retry follows a dropped connection or an outage, and finds its place kept.
            keeps_place = has_left.done() or error.code == Code.DATABASE_UNAVAILABLE
            with suppress(FireyardError):  # The lease runs out in any case.
                await waiting_creates.leave(self.database, place, keeps_place)
            raise
        finally:
            has_left.cancel()

    async def _join(self, place: Place) -> bool:
        if (is_queued := await waiting_creates.join(self.database, place)) is None:
            detail = (
                f"The organisation has {limits.WAITING_CREATES} creates waiting, the limit. Use a "
                "batch, or retry when some have finished."
            )
            raise RateLimitError(Code.RATE_LIMITED, detail)
        return is_queued

    async def _require_possible(self, caller: Caller, place: Place) -> None:
        """Raise if the request would not fit even with no other sandbox running."""
        quota = await organisations.find(self.database, caller.organisation)
        if quota and not quota.can_ever_fit([place.size] * place.count):
            detail = (
                f"{counted(place.count, 'sandbox')} with {counted(place.size.vcpus, 'vCPU')} and "
                f"{place.size.memory_mib} MiB of memory can never fit the organisation's quota. "
                "Ask for less, or ask an operator to raise the quota."
            )
            raise RateLimitError(Code.QUOTA_EXCEEDED, detail)
        able_to_run(await self.scheduler.list_hosts(), place.size, None)

    async def _finish(
        self, place: Place, first: SandboxRow, has_left: asyncio.Task[None]
    ) -> SandboxRow:
        """Leave the queue. Undo the create if neither its caller nor a retry will hear of it."""
        withdrawn = []
        async with self.database.transaction() as transaction:
            is_ours = await waiting_creates.leave(transaction, place, keeps_place=False)
            if is_ours and has_left.done():
                withdrawn = await transitions.withdraw(transaction, first.id)
        for sandbox in withdrawn:
            self.executor.spawn(sandbox)
        return first


async def _wait_for_turn(
    ticket: Ticket, has_left: asyncio.Task[None], deadline: float, wait_seconds: float
) -> None:
    """Return when the ticket is called. Raise at the deadline, or if the caller has left."""
    is_called = asyncio.create_task(ticket.is_called.wait())
    ticket.is_waiting = True
    try:
        await asyncio.wait(
            [is_called, has_left],
            timeout=deadline - time.monotonic(),
            return_when=asyncio.FIRST_COMPLETED,
        )
    finally:
        is_called.cancel()
        ticket.is_waiting = False
    if ticket.is_called.is_set() and not (has_left.done() or ticket.is_replaced):
        return ticket.is_called.clear()
    if has_left.done() or ticket.is_replaced:
        detail = "The caller left the queue, or sent the request again."
        raise RateLimitError(Code.RATE_LIMITED, detail)
    waited = f"after waiting {wait_seconds:g} seconds"
    if ticket.lacks == "quota":
        detail = f"{QUOTA_IS_FULL}, {waited}. Wait longer, or ask an operator to raise the quota."
        raise RateLimitError(Code.QUOTA_EXCEEDED, detail)
    raise no_capacity_error(f"The hosts are still full {waited}.")


def _is_quota_full(error: FireyardError) -> bool:
    return error.code == Code.QUOTA_EXCEEDED and error.detail.startswith(QUOTA_IS_FULL)
