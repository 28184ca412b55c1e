"""One attempt at a build. A build gets another attempt if its control replica dies."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from fireyard.control.builds.log import BuildLog
from fireyard.control.scheduling.scheduler import HOST_DECLINED
from fireyard.model.builds import BuildTemplate
from fireyard.model.errors import Code, UnavailableError
from fireyard.serving.retry import retry
from fireyard.store.images.builds import BuildRow
from fireyard.store.tenancy.keys import Caller

Result = TypeVar("Result")

_RETRY_SECONDS = 2


@dataclass(frozen=True)
class BuildAttempt:
    """What is being built, for whom, and where progress is reported."""

    build: BuildRow
    request: BuildTemplate
    """The request, with its recipe expanded and its registry logins decrypted."""
    caller: Caller
    log: BuildLog

    async def wait_for_host(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Repeat `call` until a host accepts. Only the build's own timeout ends the wait."""
        has_logged = False

        async def call_and_log() -> Result:
            nonlocal has_logged
            try:
                return await call()
            except UnavailableError as error:
                if _found_no_host(error) and not has_logged:
                    has_logged = True
                    await self.log.note(f"Waiting for a host. {error}")
                raise

        return await retry(
            call_and_log, when=_found_no_host, timeout=math.inf, interval=_RETRY_SECONDS
        )


def _found_no_host(error: Exception) -> bool:
    codes = (*HOST_DECLINED, Code.HOST_UNREACHABLE)
    return isinstance(error, UnavailableError) and error.code in codes
