"""Claiming VMs from warm pools. `controllers/pools.py` refills the pools."""

import asyncio
from collections import Counter

from fireyard.control.egress.enforcement import Egress
from fireyard.control.runtime.background import Background
from fireyard.control.settings import ControlSettings
from fireyard.control.workers.client import Workers
from fireyard.control.workers.liveness import HostSilentError
from fireyard.model.errors import Code, ConflictError, UnavailableError
from fireyard.store.database import Database
from fireyard.store.fleet import pools
from fireyard.store.lifecycle import inserts, sandboxes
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
        egress: Egress,
        background: Background,
        settings: ControlSettings,
    ) -> None:
        self._database = database
        self._workers = workers
        self._egress = egress
        self._background = background
        self._silence_seconds = settings.host_silence_seconds
        self._counts: Counter[tuple[str, str | None, bool]] = Counter()

    async def claim(self, new: NewSandbox) -> SandboxRow | None:
        """Make a matching pooled VM, or else a generic VM, the new sandbox. Else return None."""
        try:
            claimed = await inserts.claim(self._database, new, self._silence_seconds)
            if claimed or not new.source.generic_shape:
                return claimed
            return await inserts.claim_generic(self._database, new, self._silence_seconds)
        except UnavailableError as error:
            if error.code == Code.NO_CAPACITY:  # The host is full, so the VM is being evicted.
                return None
            raise

    async def confirm(self, claimed: SandboxRow) -> SandboxRow:
        """Send a claimed VM's settings. Raise unless the host soon confirms that the VM runs."""
        settings = await self._egress.settings_of(claimed, claimed.generation)
        try:
            async with asyncio.timeout(self._silence_seconds * _CONFIRMATION_SHARE_OF_SILENCE):
                version = await self._workers.claim(claimed, settings)
        except TimeoutError:
            raise HostSilentError(claimed.host) from None
        except ConflictError as error:
            if error.code != Code.STALE_GENERATION:  # That means a later request reached the VM.
                raise
            return claimed
        return await sandboxes.note_egress_in_force(self._database, claimed, version) or claimed

    def count(self, new: NewSandbox, is_hit: bool) -> None:
        """Count a hit or a miss. Writes are batched, so creates never queue for the pool's row."""
        if not self._counts:
            self._background.start(self._write_counts())
        self._counts[new.source.shape, new.source.generic_shape, is_hit] += 1

    async def _write_counts(self) -> None:
        await asyncio.sleep(_COUNT_BATCH_SECONDS)
        counts, self._counts = self._counts, Counter()
        for shapes in {key[:2] for key in counts}:
            hits, misses = counts[*shapes, True], counts[*shapes, False]
            await pools.add_arrivals(self._database, *shapes, hits=hits, misses=misses)
