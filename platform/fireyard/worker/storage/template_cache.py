"""Evicting template disks that exceed the cache's budget, and prefetching shared templates."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from fireyard.model.errors import FireyardError
from fireyard.system.files import discard_folder, remove_tree
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.cache import budget_bytes, complete_folders
from fireyard.worker.storage.manifests import list_boot_snapshots
from fireyard.worker.storage.templates import TemplateDisks
from fireyard.worker.storage.transfers import Requester
from fireyard.worker.vmm.vm import ROOT_DISK_FILE

log = logging.getLogger(__name__)

_BLOCK_BYTES = 512


class TemplateCache:
    """Keeps this host's template disks within `template_cache_mib`."""

    def __init__(self, settings: WorkerSettings, disks: TemplateDisks) -> None:
        self._worker_dir = settings.worker_dir
        self._folder = disks.folder
        self._disks = disks
        self._budget = budget_bytes(settings.template_cache_mib, settings.worker_dir)
        self._fetching: asyncio.Task[None] | None = None
        # Each disk is prefetched only once, or two disks that do not both fit would evict each
        # other for ever.
        self._prefetched: set[str] = set()

    async def clean_up(
        self, in_use: Callable[[], set[str | None]], shared: list[str], evict_all: bool
    ) -> None:
        """Evict the least recently used disks that are not in use, and start one prefetch.

        The most recently used disk always stays, because a sandbox that is starting may need it.
        """
        by_last_use = sorted(
            complete_folders(self._folder), key=lambda folder: folder.stat().st_mtime
        )
        sizes = {f: (f / ROOT_DISK_FILE).stat().st_blocks * _BLOCK_BYTES for f in by_last_use}
        for folder in by_last_use[:-1]:
            if (evict_all or sum(sizes.values()) > self._budget) and folder.name not in in_use():
                del sizes[folder]
                await self._evict(folder)
        is_idle = self._fetching is None or self._fetching.done()
        wanted = [sha256 for sha256 in shared if sha256 not in self._prefetched]
        if wanted and is_idle and not evict_all and sum(sizes.values()) < self._budget:
            self._prefetched.add(wanted[0])
            self._fetching = asyncio.create_task(self._prefetch(wanted[0]))

    async def _evict(self, folder: Path) -> None:
        """Remove a template's disk and its boot snapshots, which share the disk's blocks."""
        log.info("evicting template disk %s", folder.name)
        found = list_boot_snapshots(self._worker_dir)
        bases = [base for base, manifest in found.items() if manifest.template_disk == folder.name]
        for discarded in list(map(discard_folder, [*bases, folder])):
            await asyncio.to_thread(remove_tree, discarded)

    async def _prefetch(self, sha256: str) -> None:
        try:
            await self._disks.get(sha256, Requester(is_background=True))
        except FireyardError as error:
            log.warning("cannot prefetch template disk %s: %s", sha256, error)
