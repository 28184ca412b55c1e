"""Threads for one kind of blocking call, shared fairly between tenants."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from fireyard.control.runtime.admission import current_tenant
from fireyard.model.errors import Code, RateLimitError
from fireyard.serving.fair_queue import FairQueue
from fireyard.system.threads import in_thread

Result = TypeVar("Result")


class FairThreads:
    """A thread pool in which tenants take turns. `what` names the calls in an error."""

    def __init__(self, what: str, threads: int, per_tenant: int, waiting_per_tenant: int) -> None:
        detail = f"The organisation has too many {what} waiting. Retry when some have finished."
        self._threads = ThreadPoolExecutor(threads)
        self._turns = FairQueue(
            threads,
            slots_per_tenant=per_tenant,
            waiting_per_tenant=waiting_per_tenant,
            when_full=partial(RateLimitError, Code.RATE_LIMITED, detail),
        )

    async def run(self, call: Callable[[], Result]) -> Result:
        """Wait for the current tenant's turn, and make the call in a thread."""
        async with self._turns.slot(current_tenant()):
            return await in_thread(call, self._threads)
