"""Claiming VMs from warm pools. `controllers/pools.py` refills the pools."""

import asyncio
from collections import Counter

from fireyard.control.runtime.background import Background
from fireyard.control.settings import ControlSettings
from fireyard.control.workers.client import Workers
from fireyard.control.workers.liveness import HostSilentError
from fireyard.model.errors import Code, ConflictError, UnavailableError
from fireyard.store.database import Database
from fireyard.store.fleet import pools
from fireyard.store.lifecycle import inserts
from fireyard.store.lifecycle.inserts import NewSandbox
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_COUNT_BATCH_SECONDS = 0.2
_CONFIRMATION_SHARE_OF_SILENCE = 1 / 3


class PoolClaims:
    """Turns pooled VMs into sandboxes, and counts each pool's hits and misses."""

    def __init__(
        self,
        database: Database,
        workers: Workers,
        background: Background,
        settings: ControlSettings,
    ) -> None:
        self._database = database
        self._workers = workers
        self._background = background
        self._silence_seconds = settings.host_silence_seconds
        self._counts: Counter[tuple[str, bool]] = Counter()

    async def claim(self, new: NewSandbox) -> SandboxRow | None:
        """Make a matching pooled VM the new sandbox. Return None if there is no such VM."""
        try:
            return await inserts.claim(self._database, new, self._silence_seconds)
        except UnavailableError as error:
            if error.code == Code.NO_CAPACITY:  # The host is full, so the VM is being evicted.
                return None
            raise

    async def confirm_running(self, claimed: SandboxRow) -> None:
        """Raise unless the host promptly confirms that the claimed VM is alive."""
        try:
            async with asyncio.timeout(self._silence_seconds * _CONFIRMATION_SHARE_OF_SILENCE):
                await self._workers.unpause(claimed)  # For a running VM, this call only checks.
        except TimeoutError:
            raise HostSilentError(claimed.host) from None
        except ConflictError as error:
            if error.code != Code.STALE_GENERATION:  # That means a later request reached the VM.
                raise

    def count(self, new: NewSandbox, is_hit: bool) -> None:
        """Count a hit or a miss. Writes are batched, so creates never queue for the pool's row."""
        if not self._counts:
            self._background.start(self._write_counts())
        self._counts[new.source.shape, is_hit] += 1

    async def _write_counts(self) -> None:
        await asyncio.sleep(_COUNT_BATCH_SECONDS)
        counts, self._counts = self._counts, Counter()
        for shape in {shape for shape, _ in counts}:
            await pools.add_arrivals(
                self._database, shape, hits=counts[shape, True], misses=counts[shape, False]
            )
