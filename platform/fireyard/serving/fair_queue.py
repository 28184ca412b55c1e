"""A fixed number of slots that tenants share fairly."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass
class _Tenant:
    held: int = 0
    waiters: deque[asyncio.Future[None]] = field(default_factory=deque)


class FairQueue:
    """A semaphore that bounds each tenant's queue and serves tenants in turn.

    A free slot goes to the waiting tenant that holds the fewest slots, and tenants that hold
    equally many take turns. Each tenant's own requests are served in order of arrival. Slots are
    never taken back, so set `slots_per_tenant` below `slots` if a tenant controls how long it
    holds a slot.

    Args:
        slots: How many slots may be held at once, by all tenants together.
        waiting_per_tenant: How many requests each tenant may have waiting. Zero forbids waiting.
        when_full: Makes the error for a request that would exceed `waiting_per_tenant`.
        slots_per_tenant: How many slots one tenant may hold. The default is all of them.
    """

    def __init__(
        self,
        slots: int,
        *,
        waiting_per_tenant: int,
        when_full: Callable[[], Exception],
        slots_per_tenant: int | None = None,
    ) -> None:
        self._free = slots
        self._slots_per_tenant = slots if slots_per_tenant is None else slots_per_tenant
        self._waiting_per_tenant = waiting_per_tenant
        self._when_full = when_full
        # Only tenants that hold a slot or wait for one, in the order of their turns.
        self._tenants: dict[Hashable, _Tenant] = {}

    @asynccontextmanager
    async def slot(self, tenant: Hashable) -> AsyncIterator[None]:
        """Wait for a slot and hold it for the block. A cancelled wait leaves the queue."""
        state = self._tenants.setdefault(tenant, _Tenant())
        granted = asyncio.get_running_loop().create_future()
        state.waiters.append(granted)
        try:
            self._grant_free_slots()
            if len(state.waiters) > self._waiting_per_tenant:
                raise self._when_full()
            # Shielded, so that `granted` is done only if the slot was counted as held.
            await asyncio.shield(granted)
            yield
        finally:
            if granted.done():
                state.held -= 1
                self._free += 1
                self._tenants[tenant] = self._tenants.pop(tenant)
            else:
                state.waiters.remove(granted)
            if not state.held and not state.waiters:
                del self._tenants[tenant]
            self._grant_free_slots()

    def _grant_free_slots(self) -> None:
        while self._free:
            eligible = [
                state
                for state in self._tenants.values()
                if state.waiters and state.held < self._slots_per_tenant
            ]
            if not eligible:
                return
            chosen = min(eligible, key=lambda state: state.held)
            chosen.held += 1
            self._free -= 1
            chosen.waiters.popleft().set_result(None)
