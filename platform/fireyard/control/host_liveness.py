"""Telling a host that is slow from one that is frozen or gone.

A call to a worker may rightly take many minutes, so its duration says nothing. While a call waits,
the worker is probed, and the call fails only if the worker answers no probe for the time limit.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from fireyard.model.errors import Code, UnavailableError

Probe = Callable[[], Awaitable[bool]]
"""Returns whether the worker answered."""

# A host that is already known to be silent gets only this share of the time limit.
_SHARE_FOR_SILENT_HOSTS = 1 / 6


class HostSilentError(UnavailableError):
    """The host has already been waited for. The caller should report this, and not retry."""

    def __init__(self, host: str) -> None:
        detail = f"Host {host} has stopped answering. Its sandboxes may still be running."
        super().__init__(Code.HOST_UNREACHABLE, detail)


class HostLiveness:
    def __init__(self, limit_seconds: float) -> None:
        self._limit = limit_seconds
        self._silent_until: dict[str, float] = {}
        self._probes: dict[str, asyncio.Future[bool]] = {}

    @asynccontextmanager
    async def watching(self, host: str, probe: Probe, is_lost: bool) -> AsyncIterator[None]:
        """Cancel the block with `HostSilentError` if the host stops answering."""
        is_silent = is_lost or time.monotonic() < self._silent_until.get(host, 0)
        seconds = self._limit * _SHARE_FOR_SILENT_HOSTS if is_silent else self._limit
        try:
            async with asyncio.timeout(seconds) as deadline:
                extending = asyncio.create_task(self._extend(deadline, host, probe, is_silent))
                try:
                    yield
                finally:
                    extending.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise
            self._silent_until[host] = time.monotonic() + self._limit
            raise HostSilentError(host) from None
        self._silent_until.pop(host, None)

    async def _extend(
        self, deadline: asyncio.Timeout, host: str, probe: Probe, is_silent: bool
    ) -> None:
        """Move the deadline on each time the host answers a probe."""
        pause = 0 if is_silent else self._limit / 2
        while True:
            await asyncio.sleep(pause)
            pause = self._limit * _SHARE_FOR_SILENT_HOSTS / 4
            if await self._probe_once(host, probe) and not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time() + self._limit)
                pause = self._limit / 2

    def _probe_once(self, host: str, probe: Probe) -> Awaitable[bool]:
        """All the calls that wait for a host share one probe."""
        if host not in self._probes:
            self._probes[host] = asyncio.ensure_future(probe())
            self._probes[host].add_done_callback(lambda _: self._probes.pop(host))
        return asyncio.shield(self._probes[host])
