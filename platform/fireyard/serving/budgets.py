"""Memory budgets for a public server's connections and requests.

A connection starts in the anonymous budget, moves to a tenant's budget once its request is
authenticated, and moves to the idle budget between requests. No budget can use up another.
"""

import asyncio
from collections.abc import Callable, Hashable

from fireyard.guest.framing import WINDOW_BYTES, WINDOWS_IN_FLIGHT
from fireyard.model import limits

ACCOUNT_EXTENSION = "fireyard.account"
"""The key of a request's `Account` in its ASGI `extensions`."""

_CONNECTION_BYTES = 8 * limits.KIB
# While a stream waits for its client, it holds the windows that it has asked for.
_BLOCKED_STREAM_BYTES = WINDOWS_IN_FLIGHT * WINDOW_BYTES
_STALL_CHECK_SECONDS = 2


class Budget:
    """The bytes that each holder is charged, with the oldest holder first."""

    def __init__(self, limit: int, when_empty: Callable[[], object] = lambda: None) -> None:
        self.limit = limit
        self.total = 0
        self._charges: dict[Hashable, int] = {}
        self._when_empty = when_empty

    @property
    def is_exceeded(self) -> bool:
        """Whether the charges add up to more than the limit."""
        return self.total > self.limit

    @property
    def oldest(self) -> Hashable:
        """The holder that has been charged for the longest."""
        return next(iter(self._charges))

    def charge(self, holder: Hashable, size: int) -> None:
        """Replace the holder's charge."""
        self.total += size - self._charges.get(holder, 0)
        self._charges[holder] = size

    def release(self, holder: Hashable) -> None:
        """Remove the holder and its charge."""
        self.total -= self._charges.pop(holder)
        if not self._charges:
            self._when_empty()


class Budgets:
    """All of one server's budgets."""

    def __init__(
        self,
        read_seconds: float,
        anonymous_bytes: int = limits.ANONYMOUS_REQUEST_BYTES,
        tenant_bytes: int = limits.ORGANISATION_REQUEST_BYTES,
    ) -> None:
        self.read_seconds = read_seconds
        self.anonymous = Budget(anonymous_bytes)
        self.idle = Budget(limits.IDLE_CONNECTIONS * _CONNECTION_BYTES)
        self.tenant_bytes = tenant_bytes
        self._tenants: dict[str, Budget] = {}

    def used_by(self, tenant: str) -> int:
        """Return the bytes that the tenant's connections and requests hold."""
        return self._tenants[tenant].total if tenant in self._tenants else 0

    def of_tenant(self, tenant: str) -> Budget:
        """Return the tenant's budget, which the caller must charge at once."""
        if tenant not in self._tenants:
            self._tenants[tenant] = Budget(self.tenant_bytes, lambda: self._tenants.pop(tenant))
        return self._tenants[tenant]


class Account:
    """What one connection holds, and the budget that pays for it.

    The anonymous and idle budgets make room by closing their oldest connections, so a flood
    cannot keep a new caller out. A tenant's budget closes only connections whose client has
    stopped reading.
    """

    def __init__(self, budgets: Budgets, transport: asyncio.Transport) -> None:
        self.budgets = budgets
        self.held_bytes = 0
        """The bytes that the connection has received, and that no request is charged for."""
        self._transport = transport
        self._budget: Budget | None = budgets.anonymous
        self._stall_check: asyncio.TimerHandle | None = None
        self.update()

    @property
    def is_anonymous(self) -> bool:
        """Whether the connection's current request has not been authenticated."""
        return self._budget is self.budgets.anonymous

    @property
    def is_admitted(self) -> bool:
        """Whether a tenant's budget pays. If so, the client may read as slowly as it likes."""
        return self._budget not in (None, self.budgets.anonymous, self.budgets.idle)

    @property
    def is_over_budget(self) -> bool:
        """Whether the budget that pays for the connection is exceeded."""
        return self._budget is not None and self._budget.is_exceeded

    def admit(self, tenant: str) -> None:
        """Move the connection to the tenant's budget, for the current request."""
        if self._budget:
            self.move_to(self.budgets.of_tenant(tenant), held_bytes=0)

    def move_to(self, budget: Budget, held_bytes: int) -> None:
        """Charge another budget, for `held_bytes`. Do nothing if the account is closed."""
        if self._budget:
            if budget is not self._budget:
                self._budget.release(self)
            self._budget, self.held_bytes = budget, held_bytes
            self.update()

    def hold(self, more_bytes: int) -> None:
        """Charge for more received bytes."""
        self.held_bytes += more_bytes
        self.update()

    def update(self) -> None:
        """Charge the budget for what the connection holds now."""
        if (budget := self._budget) is None:
            return
        unsent = self._transport.get_write_buffer_size()
        blocked = _BLOCKED_STREAM_BYTES if self._stall_check and self.is_admitted else 0
        budget.charge(self, _CONNECTION_BYTES + self.held_bytes + unsent + blocked)
        while budget.is_exceeded and not self.is_admitted:
            oldest = budget.oldest
            assert isinstance(oldest, Account)
            oldest.abort()

    def pause_writing(self) -> None:
        """Start to watch for a stalled client, because the write buffer is full."""
        self._check_for_stall_later(stalled_seconds=0)
        self.update()

    def resume_writing(self) -> None:
        """Stop watching for a stalled client."""
        if self._stall_check:
            self._stall_check.cancel()
            self._stall_check = None
        self.update()

    def abort(self) -> None:
        """Close the connection, and discard what it has not sent."""
        self.close()
        self._transport.abort()

    def close(self) -> None:
        """Release the charge for good. The connection itself stays open."""
        if self._budget:
            self._budget.release(self)
            self._budget = None
        self.resume_writing()

    def _check_for_stall_later(self, stalled_seconds: float) -> None:
        unsent = self._transport.get_write_buffer_size()
        interval = min(_STALL_CHECK_SECONDS, self.budgets.read_seconds)

        def check() -> None:
            if self._transport.get_write_buffer_size() < unsent:
                return self._check_for_stall_later(stalled_seconds=0)
            stalled = stalled_seconds + interval
            is_late = stalled >= self.budgets.read_seconds and not self.is_admitted
            if is_late or self.is_over_budget:
                return self.abort()
            return self._check_for_stall_later(stalled)

        self._stall_check = asyncio.get_running_loop().call_later(interval, check)
