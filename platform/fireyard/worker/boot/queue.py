"""The queue for cold boots, which tenants share fairly."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from weakref import WeakValueDictionary

from fireyard.model.errors import Code, UnavailableError
from fireyard.serving.fair_queue import FairQueue

# A boot that runs a start command or a sandbox's own disk lasts as long as the tenant likes, up to
# its time limit. Those boots have separate slots, and a tenant holds one slot of each kind at most.
_PLAIN_SLOTS = 4
_TENANT_CODE_SLOTS = 12
BOOT_SLOTS = _PLAIN_SLOTS + _TENANT_CODE_SLOTS
WAITING_BOOTS_PER_TENANT = 16


@dataclass
class _Boot:
    task: asyncio.Task[None]
    waiters: int = 0


class BootQueue:
    """Hands out boot slots. Each slot comes with a uid for the VM.

    A boot uses the memory that is reserved for the sandbox that waits for the boot.
    """

    def __init__(self, host_name: str, uids: list[int]) -> None:
        def when_full() -> UnavailableError:
            detail = (
                f"Your organisation already has {WAITING_BOOTS_PER_TENANT} boots waiting on host "
                f"{host_name}. Try again when they have finished."
            )
            return UnavailableError(Code.HOST_BUSY, detail)

        self._plain, self._tenant_code = (
            FairQueue(
                slots,
                slots_per_tenant=1,
                waiting_per_tenant=WAITING_BOOTS_PER_TENANT,
                when_full=when_full,
            )
            for slots in (_PLAIN_SLOTS, _TENANT_CODE_SLOTS)
        )
        self._free_uids = uids
        self._boots: dict[tuple[Hashable, str | None], _Boot] = {}
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def slot(self, tenant: str | None, runs_tenant_code: bool) -> AsyncIterator[int]:
        """Wait for a slot in the tenant's share of the queue, and yield the uid to boot with."""
        async with (self._tenant_code if runs_tenant_code else self._plain).slot(tenant):
            uid = self._free_uids.pop()
            try:
                yield uid
            finally:
                self._free_uids.append(uid)

    async def share(
        self,
        key: Hashable,
        tenant: str | None,
        runs_tenant_code: bool,
        boot: Callable[[int], Awaitable[None]],
    ) -> None:
        """Run `boot` once for all of a tenant's callers with this key, or until they all leave.

        Each tenant queues separately, so that none waits behind another's backlog. Their calls
        for one key never overlap, and `boot` should return at once if its work is already done.
        """

        async def run() -> None:
            async with (
                self.slot(tenant, runs_tenant_code) as uid,
                self._locks.setdefault(key, asyncio.Lock()),
            ):
                await boot(uid)

        shared = self._boots.get((key, tenant))
        if shared is None:
            shared = self._boots[key, tenant] = _Boot(asyncio.create_task(run()))
        shared.waiters += 1
        try:
            await asyncio.shield(shared.task)
        finally:
            shared.waiters -= 1
            if not shared.waiters:
                del self._boots[key, tenant]
                if shared.task.cancel():
                    # The boot VM must be gone before its memory goes to another sandbox.
                    await asyncio.wait([shared.task])
