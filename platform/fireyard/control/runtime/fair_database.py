"""Sharing a replica's few database connections fairly between tenants."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg
from asyncpg.pool import PoolConnectionProxy

from fireyard.control.runtime.admission import current_tenant
from fireyard.model.errors import Code, UnavailableError
from fireyard.serving.fair_queue import FairQueue
from fireyard.store.database import CALL_SECONDS, POOL_SIZE, Database

# One connection elects the leader. Two more stay free of any one tenant's slow statements.
_CONNECTIONS_PER_TENANT = POOL_SIZE - 3
# More than the requests that fit in a tenant's budget.
_WAITING_PER_TENANT = 16_384


class FairDatabase(Database):
    """Lends a free connection to the waiting tenant that holds the fewest."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._turns = FairQueue(
            POOL_SIZE,
            slots_per_tenant=_CONNECTIONS_PER_TENANT,
            waiting_per_tenant=_WAITING_PER_TENANT,
            when_full=_too_busy,
        )

    @asynccontextmanager
    async def connection(self) -> AsyncIterator["PoolConnectionProxy[asyncpg.Record]"]:
        """Borrow a connection when it is the current tenant's turn."""
        async with await self._take_turn(), self._database.connection() as connection:
            yield connection

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Database]:
        """Open a transaction when it is the current tenant's turn."""
        async with await self._take_turn(), self._database.transaction() as transaction:
            yield transaction

    async def _take_turn(self) -> AsyncExitStack:
        turn = AsyncExitStack()
        try:
            async with asyncio.timeout(CALL_SECONDS):
                await turn.enter_async_context(self._turns.slot(current_tenant()))
        except TimeoutError:
            raise _too_busy() from None
        return turn


def _too_busy() -> UnavailableError:
    detail = "The database is not keeping up. Running sandboxes are not affected. Retry later."
    return UnavailableError(Code.DATABASE_UNAVAILABLE, detail)
