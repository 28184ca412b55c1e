"""Serving creates from warm pools. The leader's controller keeps them filled."""

import asyncio
from collections import Counter

from fireyard.control.runtime.background import Background
from fireyard.control.settings import ControlSettings
from fireyard.model.errors import Code, UnavailableError
from fireyard.store.database import Database
from fireyard.store.fleet import pools
from fireyard.store.lifecycle import inserts
from fireyard.store.lifecycle.inserts import NewSandbox
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_TALLY_SECONDS = 0.2


class PoolClaims:
    def __init__(
        self, database: Database, background: Background, settings: ControlSettings
    ) -> None:
        self._database = database
        self._background = background
        self._settings = settings
        self._arrivals: Counter[tuple[str, bool]] = Counter()

    async def claim(self, new: NewSandbox) -> SandboxRow | None:
        try:
            return await inserts.claim(self._database, new, self._settings.host_silence_seconds)
        except UnavailableError as error:
            if error.code == Code.NO_CAPACITY:  # That VM is about to give way.
                return None
            raise

    def count(self, new: NewSandbox, is_hit: bool) -> None:
        """The counts are written in batches, or every create would queue for its pool's row."""
        if not self._arrivals:
            self._background.start(self._write_counts())
        self._arrivals[new.origin.shape, is_hit] += 1

    async def _write_counts(self) -> None:
        await asyncio.sleep(_TALLY_SECONDS)
        arrivals, self._arrivals = self._arrivals, Counter()
        for shape in {shape for shape, _ in arrivals}:
            await pools.add_arrivals(
                self._database, shape, hits=arrivals[shape, True], misses=arrivals[shape, False]
            )
