"""Keeping this host's templates within their budget, and fetching shared ones ahead of need."""

import asyncio
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from fireyard.model import limits
from fireyard.objects import open_object_store
from fireyard.system.files import discard_folder, is_partial, remove_tree
from fireyard.system.programs import HostError
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.manifests import BaseManifest
from fireyard.worker.templates import TEMPLATES_FOLDER, fetch_disk
from fireyard.worker.vmm.vm import BASE_FILE, ROOT_DISK_FILE

log = logging.getLogger(__name__)

_DEFAULT_SHARE = 0.25
_BLOCK_BYTES = 512


class TemplateCache:
    def __init__(self, settings: WorkerSettings) -> None:
        self._worker_dir = settings.worker_dir
        self._folder = settings.worker_dir / TEMPLATES_FOLDER
        self._objects = open_object_store(settings.object_store)
        self._budget = (settings.template_cache_mib or 0) * limits.MIB or int(
            _DEFAULT_SHARE * shutil.disk_usage(settings.worker_dir).total
        )
        self._fetching: asyncio.Task[None] | None = None
        # Each is fetched ahead only once, or two that do not both fit would evict each other.
        self._fetched_ahead: set[str] = set()

    async def tidy(
        self, in_use: Callable[[], set[str | None]], shared: list[str], keeps_none: bool
    ) -> None:
        """The one that was used last stays too: it may be for a sandbox that is on its way."""
        whole = [folder for folder in self._folder.glob("*/") if not is_partial(folder)]
        by_last_use = sorted(whole, key=lambda folder: folder.stat().st_mtime)
        sizes = {f: (f / ROOT_DISK_FILE).stat().st_blocks * _BLOCK_BYTES for f in by_last_use}
        for folder in by_last_use[:-1]:
            if (keeps_none or sum(sizes.values()) > self._budget) and folder.name not in in_use():
                del sizes[folder]
                await self._evict(folder)
        is_idle = self._fetching is None or self._fetching.done()
        wanted = [sha256 for sha256 in shared if sha256 not in self._fetched_ahead]
        if wanted and is_idle and not keeps_none and sum(sizes.values()) < self._budget:
            self._fetched_ahead.add(wanted[0])
            self._fetching = asyncio.create_task(self._fetch_ahead(wanted[0]))

    async def _evict(self, folder: Path) -> None:
        """Its bases go with it, for they share its blocks."""
        log.info("evicting template disk %s", folder.name)
        found = [file.parent for file in self._worker_dir.glob(f"base-snapshots/*/*/{BASE_FILE}")]
        bases = [
            base
            for base in found
            if not is_partial(base) and BaseManifest.read(base).template_disk == folder.name
        ]
        for discarded in list(map(discard_folder, [*bases, folder])):
            await asyncio.to_thread(remove_tree, discarded)

    async def _fetch_ahead(self, sha256: str) -> None:
        try:
            await asyncio.to_thread(fetch_disk, sha256, self._objects, self._worker_dir)
        except (HostError, OSError) as error:
            log.warning("cannot fetch template disk %s ahead of need: %s", sha256, error)
