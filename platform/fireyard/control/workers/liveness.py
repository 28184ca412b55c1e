"""Telling a slow host from a host that is frozen or gone.

A healthy call to a worker can take many minutes, so its duration proves nothing. While a call
waits, the worker is probed. The call fails only if the worker answers no probe within the time
limit.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from fireyard.control.runtime.background import Background, until_first_ends
from fireyard.control.runtime.clock import Clock
from fireyard.model.errors import Code, UnavailableError

Probe = Callable[[], Coroutine[Any, Any, bool]]
"""Returns whether the worker answered."""

# A host that is already known to be silent gets only this share of the time limit.
_SUSPECT_SHARE = 1 / 6
_PROBE_ATTEMPTS = 5


class HostSilentError(UnavailableError):
    """The host has already been waited for. The caller should report this, and not retry."""

    def __init__(self, host: str) -> None:
        detail = (
            f"Host {host} has stopped answering. Its sandboxes may still be running. A pending "
            "change of state, such as a suspend, will finish when the host returns."
        )
        super().__init__(Code.HOST_UNREACHABLE, detail)


class HostLiveness:
    """Probes the hosts that calls are waiting for."""

    def __init__(self, limit_seconds: float, clock: Clock, background: Background) -> None:
        self._limit = limit_seconds
        self._clock = clock
        self._silent_until: dict[str, float] = {}
        self._background = background

    @asynccontextmanager
    async def watching(self, host: str, probe: Probe, is_lost: bool) -> AsyncIterator[None]:
        """Cancel the block with `HostSilentError` if the host stops answering."""
        try:
            async with asyncio.timeout(None) as deadline:
                watch = asyncio.create_task(self._expire_on_silence(deadline, host, probe, is_lost))
                try:
                    yield
                finally:
                    watch.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise
            self._silent_until[host] = self._clock.monotonic() + self._limit
            raise HostSilentError(host) from None
        self._silent_until.pop(host, None)

    async def _expire_on_silence(
        self, deadline: asyncio.Timeout, host: str, probe: Probe, is_lost: bool
    ) -> None:
        """Wait half the limit, give the host the other half to answer a probe, and repeat."""
        is_suspect = is_lost or self._clock.monotonic() < self._silent_until.get(host, 0)
        is_alive = not is_suspect or await self._answers(host, probe, self._limit * _SUSPECT_SHARE)
        while is_alive:
            await self._clock.sleep(self._limit / 2)
            is_alive = await self._answers(host, probe, self._limit / 2)
        deadline.reschedule(0)

    async def _answers(self, host: str, probe: Probe, seconds: float) -> bool:
        has_answered = False

        async def keep_probing() -> None:
            nonlocal has_answered
            while not (has_answered := await self._probe_once(host, probe)):
                await self._clock.sleep(seconds / _PROBE_ATTEMPTS)

        await until_first_ends(keep_probing(), self._clock.sleep(seconds))
        return has_answered

    def _probe_once(self, host: str, probe: Probe) -> Awaitable[bool]:
        """Probe the host. All the calls that wait for one host share a probe."""
        return asyncio.shield(self._background.start_once(("probe", host), probe()))
