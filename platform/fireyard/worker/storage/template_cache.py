"""Evicting template disks that exceed the cache's budget, and prefetching shared templates."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from fireyard.model.errors import FireyardError
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.cache import budget_bytes, complete_folders, oldest_first
from fireyard.worker.storage.templates import TemplateDisks
from fireyard.worker.storage.transfers import Requester

log = logging.getLogger(__name__)


class TemplateCache:
    """Keeps this host's template disks within `template_cache_mib`."""

    def __init__(self, settings: WorkerSettings, disks: TemplateDisks) -> None:
        self._sizes: dict[Path, int] = {}
        self._disks = disks
        self._budget = budget_bytes(settings.template_cache_mib, settings.worker_dir)
        self._fetching: asyncio.Task[None] | None = None
        # Each disk is prefetched only once, or two disks that do not both fit would evict each
        # other for ever.
        self._prefetched: set[str] = set()

    @property
    def ids(self) -> set[str]:
        """The disks that the last clean-up left."""
        return {folder.name for folder in self._sizes}

    async def clean_up(
        self, in_use: Callable[[], set[str | None]], shared: list[str], evict_all: bool
    ) -> None:
        """Evict the least recently used disks that are not in use, and start one prefetch.

        The most recently used disk always stays, because a sandbox that is starting may need it.
        """
        self._sizes = await asyncio.to_thread(
            lambda: oldest_first(complete_folders(self._disks.folder), self._sizes)
        )
        total = sum(self._sizes.values())
        for folder in list(self._sizes)[:-1]:
            if (evict_all or total > self._budget) and folder.name not in in_use():
                total -= self._sizes.pop(folder)
                await self._disks.evict(folder.name)
        is_idle = self._fetching is None or self._fetching.done()
        wanted = [sha256 for sha256 in shared if sha256 not in self._prefetched]
        if wanted and is_idle and not evict_all and total < self._budget:
            self._prefetched.add(wanted[0])
            self._fetching = asyncio.create_task(self._prefetch(wanted[0]))

    async def _prefetch(self, sha256: str) -> None:
        try:
            await self._disks.get(sha256, Requester(is_background=True))
        except FireyardError as error:
            log.warning("cannot prefetch template disk %s: %s", sha256, error)
