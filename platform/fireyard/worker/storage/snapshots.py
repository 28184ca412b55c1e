"""The snapshots on this host. Once one is stored, its folder here is only a cache."""

import asyncio
import os
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from fireyard.model import limits
from fireyard.model.errors import Code, UnavailableError
from fireyard.model.snapshots import SNAPSHOT_FORMAT, SnapshotSource, Stored
from fireyard.model.templates import Release
from fireyard.objects import open_object_store
from fireyard.system.files import discard_folder, is_partial, remove_tree
from fireyard.system.threads import in_thread
from fireyard.worker.metrics import SNAPSHOT_BYTES, SNAPSHOT_SECONDS
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.manifests import BaseManifest, SnapshotManifest
from fireyard.worker.storage.transfer import Transfer
from fireyard.worker.storage.volumes import VolumeImages
from fireyard.worker.templates import fetch_disk
from fireyard.worker.vmm import drives
from fireyard.worker.vmm.vm import BASE_FILE

Result = TypeVar("Result")

_CONCURRENT_TRANSFERS = 4
_KEPT_SNAPSHOTS = 256
_KEPT_BASES = 16
# One that is not stored is waited for, unless control has lost all memory of it.
_UNSTORED_SECONDS = 24 * 3600


class Snapshots:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._folder = settings.worker_dir / "snapshots" / f"v{SNAPSHOT_FORMAT}"
        self._bases = settings.worker_dir / "fetched-bases" / f"v{SNAPSHOT_FORMAT}"
        self._objects = open_object_store(settings.object_store)
        self._transfer = Transfer(self._objects)
        self._volumes = VolumeImages(settings.worker_dir, self._objects)
        self._transfers = asyncio.Semaphore(_CONCURRENT_TRANSFERS)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._in_use: Counter[Path] = Counter()
        for folder in (self._folder, self._bases):
            for partial_folder in filter(is_partial, folder.glob("*")):
                remove_tree(partial_folder)

    def folder_of(self, snapshot_id: str) -> Path:
        return self._folder / snapshot_id

    def ids(self) -> list[str]:
        return [folder.name for folder in _whole(self._folder)]

    async def store(self, snapshot_id: str, base_object: str, release: Release) -> Stored:
        folder = self.folder_of(snapshot_id)
        with self._using(folder):
            async with self._turn(snapshot_id):
                if not folder.exists():
                    raise _gone(snapshot_id)
                manifest = SnapshotManifest.read(folder)
                if manifest.stored:
                    return manifest.stored
                disk = await self.template_disk(release)
                async with self._turn(manifest.captured.base_id):
                    await self._run(partial(self._transfer.store_base, folder, base_object, disk))
                with SNAPSHOT_SECONDS.labels("store").time():
                    stored = await self._run(
                        partial(self._transfer.store_snapshot, folder, snapshot_id)
                    )
                SNAPSHOT_BYTES.inc(stored.bytes)
                with suppress(OSError):  # Then a repeated order only stores it again.
                    noted = manifest.model_copy(update={"stored": stored})
                    await in_thread(partial(noted.write, folder))
                return stored

    @asynccontextmanager
    async def fetched(self, source: SnapshotSource, release: Release) -> AsyncIterator[Path]:
        """Its folder, which is checked and whole, and stays for the block."""
        folder = self.folder_of(source.id)
        with self._using(folder):
            async with self._turn(source.id):
                if not folder.exists():
                    with SNAPSHOT_SECONDS.labels("fetch").time():
                        await self._fetch(source, release, folder)
            os.utime(folder)
            yield folder

    @asynccontextmanager
    async def volume(self, version: str, blank_mib: int | None = None) -> AsyncIterator[Path]:
        """Its image, which stays for the block. With `blank_mib` it is a new, empty one."""
        with self._using(self._volumes.folder_of(version)):
            async with self._turn(version):
                if blank_mib:
                    image = await self._run(partial(self._volumes.make_blank, version, blank_mib))
                else:
                    image = await self._run(partial(self._volumes.fetch, version))
            yield image

    async def store_volumes(self, folder: Path, versions: list[str]) -> dict[str, int]:
        """From a snapshot's folder or a VM's. Returns the size of each one's object."""
        sizes = {}
        with self._using(folder):
            for version in versions:
                if not (image := drives.images_in(folder).get(version)):
                    raise _gone(folder.name)
                async with self._turn(version):
                    sizes[version] = await self._run(partial(self._volumes.store, version, image))
        return sizes

    async def tidy(
        self, unwanted: list[str], keeps_no_cache: bool, in_transit: set[str | None]
    ) -> None:
        """Remove those that control no longer needs, and the least used of any surplus."""
        by_age = sorted(_whole(self._folder), key=lambda folder: folder.stat().st_mtime)
        for count, folder in zip(range(len(by_age), 0, -1), by_age, strict=True):
            is_surplus = keeps_no_cache or count > _KEPT_SNAPSHOTS or self._is_short_of_disk()
            is_surplus &= folder.name not in in_transit
            if folder.name in unwanted or (is_surplus and _is_only_a_cache(folder)):
                await self._discard(folder)
        bases = sorted(_whole(self._bases), key=lambda folder: folder.stat().st_mtime)
        for folder in bases if keeps_no_cache or self._is_short_of_disk() else bases[:-_KEPT_BASES]:
            await self._discard(folder)
        for folder in self._volumes.list_surplus(keeps_no_cache or self._is_short_of_disk()):
            await self._discard(folder)

    async def _fetch(self, source: SnapshotSource, release: Release, folder: Path) -> None:
        if source.sha256 is None:
            raise _gone(source.id)
        with self._using(self._bases / source.base_id):
            async with self._turn(source.base_id):
                base = self._find_base(source.base_id)
                if not base.exists():
                    disk = await self.template_disk(release)
                    await self._run(partial(self._transfer.fetch_base, source, disk, base))
            os.utime(base)
            async with AsyncExitStack() as held:
                volumes = [await held.enter_async_context(self.volume(v)) for v in source.volumes]
                await self._run(
                    partial(self._transfer.fetch_snapshot, source, base, volumes, folder)
                )

    def _find_base(self, base_id: str) -> Path:
        """Where it is, if this host booted it; and otherwise where a fetched copy belongs."""
        for manifest in self._settings.worker_dir.glob(f"base-snapshots/*/*/{BASE_FILE}"):
            if not is_partial(manifest.parent) and BaseManifest.read(manifest.parent).id == base_id:
                return manifest.parent
        return self._bases / base_id

    async def template_disk(self, release: Release) -> Path:
        return await self._run(
            partial(fetch_disk, release.disk_sha256, self._objects, self._settings.worker_dir)
        )

    async def _run(self, work: Callable[[], Result]) -> Result:
        async with self._transfers:
            return await in_thread(work)

    def _turn(self, name: str) -> asyncio.Lock:
        return self._turns.setdefault(name, asyncio.Lock())

    @contextmanager
    def _using(self, folder: Path) -> Iterator[None]:
        self._in_use[folder] += 1
        try:
            yield
        finally:
            self._in_use -= Counter([folder])

    async def _discard(self, folder: Path) -> None:
        if folder not in self._in_use:
            await asyncio.to_thread(remove_tree, discard_folder(folder))

    def _is_short_of_disk(self) -> bool:
        free = shutil.disk_usage(self._settings.worker_dir).free
        return free < 2 * self._settings.disk_reserve_mib * limits.MIB


def _whole(parent: Path) -> list[Path]:
    return [folder for folder in parent.glob("*") if not is_partial(folder)]


def _is_only_a_cache(folder: Path) -> bool:
    is_abandoned = time.time() - folder.stat().st_mtime > _UNSTORED_SECONDS
    return is_abandoned or SnapshotManifest.read(folder).stored is not None


def _gone(snapshot_id: str) -> UnavailableError:
    detail = f"The host no longer has snapshot {snapshot_id}, which was not stored. Try again."
    return UnavailableError(Code.STORAGE_FAILED, detail)
