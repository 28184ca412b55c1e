"""The folders of snapshots and volumes on this host, bounded by bytes."""

import asyncio
import os
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from fireyard.model import limits
from fireyard.system.files import discard_folder, is_partial, remove_tree
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.vmm.vm import BASE_PREFIX

_DEFAULT_SHARE = 0.25
_BLOCK_BYTES = 512


class FolderCache:
    """Fills folders on demand, and evicts the least recently used that nothing is reading."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._budget = budget_bytes(settings.snapshot_cache_mib, settings.worker_dir)
        self._in_use: Counter[Path] = Counter()
        self._locks: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()
        self._sizes: dict[Path, int] = {}

    @asynccontextmanager
    async def filled(
        self, folder: Path, fill: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[Path]:
        """Yield the folder for the block, calling `fill` if it is missing. A hit never waits."""
        with self.using(folder):
            if not folder.exists():
                async with self._locks.setdefault(folder, asyncio.Lock()):
                    if not folder.exists():
                        await fill()
            os.utime(folder)
            yield folder

    @contextmanager
    def using(self, folder: Path) -> Iterator[None]:
        """Keep the folder for the block."""
        self._in_use[folder] += 1
        try:
            yield
        finally:
            self._in_use -= Counter([folder])

    async def discard(self, folder: Path) -> None:
        """Remove a folder, unless it is in use."""
        if folder not in self._in_use:
            await asyncio.to_thread(remove_tree, discard_folder(folder))

    async def evict(self, evictable: Iterable[Path], evict_all: bool) -> None:
        """Remove the oldest of these folders until the rest fit, and the disk has room.

        Blocks that several folders share count for each, so the cache may use far less.
        """
        by_age = sorted(evictable, key=lambda folder: folder.stat().st_mtime)
        self._sizes = {folder: self._sizes.get(folder) or _size_of(folder) for folder in by_age}
        total = sum(self._sizes.values())
        for folder in by_age:
            if not (evict_all or total > self._budget or self._is_short_of_disk()):
                break
            total -= self._sizes[folder]
            await self.discard(folder)

    def _is_short_of_disk(self) -> bool:
        free = shutil.disk_usage(self._settings.worker_dir).free
        return free < 2 * self._settings.disk_reserve_mib * limits.MIB


def budget_bytes(configured_mib: int | None, worker_dir: Path) -> int:
    """Return the size of a cache: as configured, or else a share of the data disk."""
    if configured_mib:
        return configured_mib * limits.MIB
    return int(_DEFAULT_SHARE * shutil.disk_usage(worker_dir).total)


def complete_folders(parent: Path) -> list[Path]:
    """List the folders in `parent`, except those that are being written or removed."""
    return [folder for folder in parent.glob("*/") if not is_partial(folder)]


def remove_partial_folders(parent: Path) -> None:
    """Remove what an earlier worker left half written."""
    for partial in filter(is_partial, parent.glob("*/")):
        remove_tree(partial)


def _size_of(folder: Path) -> int:
    """Add up a folder's files, except the links to a boot snapshot."""
    own = (file for file in folder.iterdir() if not file.name.startswith(BASE_PREFIX))
    return sum(file.stat().st_blocks for file in own) * _BLOCK_BYTES
