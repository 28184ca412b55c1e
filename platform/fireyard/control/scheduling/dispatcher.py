"""Waking this replica's waiting creates when it is their turn.

Every replica reads the same queue and makes the same decision, so replicas need no lock. A wrong
decision is harmless, because the database rejects a sandbox that does not fit.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from fireyard.control.runtime.background import Background
from fireyard.control.runtime.clock import Clock
from fireyard.control.scheduling.rank import without_reserved
from fireyard.control.scheduling.scheduler import Scheduler
from fireyard.control.scheduling.turns import Verdict, choose_turns
from fireyard.model.errors import UnavailableError
from fireyard.store.database import Database
from fireyard.store.fleet import unmet_demand, waiting_creates

_PASS_SECONDS = 0.25
_RENEW_SECONDS = waiting_creates.LEASE_SECONDS / 4


@dataclass
class Ticket:
    """What the dispatcher tells one open request."""

    is_called: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when it is the request's turn, or when `is_replaced` is."""
    is_waiting: bool = False
    is_replaced: bool = False
    """A retry has taken over the request's place."""
    lacks: Verdict = "capacity"


class Dispatcher:
    """Renews the leases of this replica's waiting creates, and calls each create in its turn."""

    def __init__(
        self, database: Database, scheduler: Scheduler, background: Background, clock: Clock
    ) -> None:
        self._database = database
        self._scheduler = scheduler
        self._background = background
        self._clock = clock
        self._tickets: dict[str, Ticket] = {}
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def ticket_for(self, holder: str) -> Iterator[Ticket]:
        """Look after a request's row in the queue for the block."""
        self._tickets[holder] = ticket = Ticket()
        if self._task is None or self._task.done():
            self._task = self._background.start(self._run())
        try:
            yield ticket
        finally:
            del self._tickets[holder]

    async def _run(self) -> None:
        renewed_at = self._clock.monotonic()
        while self._tickets:
            await asyncio.sleep(_PASS_SECONDS)
            with suppress(UnavailableError):
                if self._clock.monotonic() > renewed_at + _RENEW_SECONDS:
                    await self._renew()
                    renewed_at = self._clock.monotonic()
                if any(ticket.is_waiting for ticket in self._tickets.values()):
                    await self._call_next()

    async def _renew(self) -> None:
        tickets = dict(self._tickets)
        for holder in tickets.keys() - await waiting_creates.renew(self._database, list(tickets)):
            tickets[holder].is_replaced = True
            tickets[holder].is_called.set()

    async def _call_next(self) -> None:
        waiting = {holder: it for holder, it in self._tickets.items() if it.is_waiting}
        # The queue is read first. A create that starts meanwhile then counts twice, and not never.
        waiters = await waiting_creates.list_next(self._database)
        reserved = await unmet_demand.list_reserved(self._database)
        hosts = without_reserved(await self._scheduler.list_hosts(), reserved)
        for holder, verdict in choose_turns(waiters, list(hosts)).items():
            if ticket := waiting.get(holder):
                if verdict == "turn":
                    ticket.is_called.set()
                else:
                    ticket.lacks = verdict
