"""The folders of snapshots and volumes on this host, bounded by bytes."""

import asyncio
import os
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from fireyard.model import limits
from fireyard.system.files import discard_folder, is_partial, remove_tree
from fireyard.system.threads import in_thread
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
        self._leaving: set[Path] = set()
        self._sizes: dict[Path, int] = {}

    @asynccontextmanager
    async def filled(
        self, folder: Path, fill: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[Path]:
        """Yield the folder for the block, calling `fill` if it is missing. A hit never waits."""
        with self.using(folder):
            if folder in self._leaving or not await touch(folder):
                async with self._locks.setdefault(folder, asyncio.Lock()):
                    if not await touch(folder):
                        await fill()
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
        if folder in self._in_use:  # A download may be holding the lock.
            return
        async with self._locks.setdefault(folder, asyncio.Lock()):
            if folder not in self._in_use:
                self._leaving.add(folder)
                try:
                    discarded = await in_thread(partial(discard_folder, folder))
                finally:
                    self._leaving.remove(folder)
                await asyncio.to_thread(remove_tree, discarded)

    async def evict(self, evictable: Iterable[Path], evict_all: bool) -> None:
        """Remove the oldest of these folders until the rest fit, and the disk has room.

        Blocks that several folders share count for each, so the cache may use far less.
        """
        self._sizes = await asyncio.to_thread(oldest_first, evictable, self._sizes)
        total = sum(self._sizes.values())
        for folder in self._sizes:
            is_over = evict_all or total > self._budget
            if not (is_over or await asyncio.to_thread(self._is_short_of_disk)):
                break
            total -= self._sizes[folder]
            await self.discard(folder)

    def _is_short_of_disk(self) -> bool:
        free = shutil.disk_usage(self._settings.worker_dir).free
        return free < 2 * self._settings.disk_reserve_mib * limits.MIB


def budget_bytes(
    configured_mib: int | None, worker_dir: Path, share: float = _DEFAULT_SHARE
) -> int:
    """Return the size of a cache: as configured, or else a share of the data disk."""
    if configured_mib:
        return configured_mib * limits.MIB
    return int(share * shutil.disk_usage(worker_dir).total)


async def touch(folder: Path) -> bool:
    """Mark a cached folder as just used. Return False if the folder does not exist."""
    try:
        await asyncio.to_thread(os.utime, folder)
    except FileNotFoundError:
        return False
    return True


def oldest_first(folders: Iterable[Path], known: Mapping[Path, int]) -> dict[Path, int]:
    """Return each folder's size, least recently used first. `known` has earlier sizes. Blocks."""
    by_age = sorted(folders, key=lambda folder: folder.stat().st_mtime)
    return {folder: known.get(folder) or _size_of(folder) for folder in by_age}


def complete_folders(parent: Path) -> list[Path]:
    """List the folders in `parent`, except those that are being written or removed."""
    return [folder for folder in parent.glob("*/") if not is_partial(folder)]


def remove_partial_folders(parent: Path) -> None:
    """Remove what an earlier worker left half written."""
    for unfinished in filter(is_partial, parent.glob("*/")):
        remove_tree(unfinished)


def _size_of(folder: Path) -> int:
    """Add up a folder's files, except the links to a boot snapshot."""
    own = (file for file in folder.iterdir() if not file.name.startswith(BASE_PREFIX))
    return sum(file.stat().st_blocks for file in own) * _BLOCK_BYTES
