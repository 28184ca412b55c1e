"""The snapshots on this host. Once a snapshot is uploaded, its local folder is only a cache."""

import asyncio
import os
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from fireyard.model import limits
from fireyard.model.errors import Code, UnavailableError
from fireyard.model.snapshots import SNAPSHOT_FORMAT, Captured, SnapshotSource, Stored
from fireyard.model.templates import TemplateVersion
from fireyard.objects import open_object_store
from fireyard.serving.fair_queue import FairQueue
from fireyard.system.files import discard_folder, is_partial, remove_tree
from fireyard.system.programs import HostError
from fireyard.system.threads import in_thread
from fireyard.worker.metrics import SNAPSHOT_BYTES, SNAPSHOT_SECONDS
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.manifests import BaseManifest, SnapshotManifest
from fireyard.worker.storage.templates import cached_disk, fetch_disk, repair_disk
from fireyard.worker.storage.transfer import ArchiveTransfer
from fireyard.worker.storage.verified import VerifiedObjects
from fireyard.worker.storage.volumes import VolumeImages
from fireyard.worker.vmm import drives
from fireyard.worker.vmm.vm import BASE_FILE

Result = TypeVar("Result")

# One tenant's transfers may be very large, so they must leave slots for other tenants.
_TRANSFERS = 6
_TRANSFERS_PER_TENANT = 4
_KEPT_SNAPSHOTS = 256
_KEPT_BASES = 16
# A snapshot that was never uploaded is kept this long, in case control still asks for it.
_UNSTORED_SECONDS = 24 * 3600


class LocalSnapshots:
    """Uploads, downloads and evicts this host's snapshots, and the objects they depend on.

    Transfers share a fair queue. `tenant` is the id of the organisation whose share of the queue a
    transfer uses, or None for the platform.
    """

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._folder = settings.worker_dir / "snapshots" / f"v{SNAPSHOT_FORMAT}"
        self._bases = settings.worker_dir / "fetched-bases" / f"v{SNAPSHOT_FORMAT}"
        self._objects = open_object_store(settings.object_store)
        self._verified = VerifiedObjects(self._objects, settings.worker_dir)
        self._transfer = ArchiveTransfer(self._verified)
        self._volumes = VolumeImages(settings.worker_dir, self._transfer)
        self._transfers = FairQueue(
            _TRANSFERS,
            slots_per_tenant=_TRANSFERS_PER_TENANT,
            waiting_per_tenant=settings.max_sandboxes,
            when_full=partial(_too_many_transfers, settings.host_name),
        )
        # Transfers would fill the default executor, which every other operation needs.
        self._threads = ThreadPoolExecutor(_TRANSFERS, "transfer")
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._in_use: Counter[Path] = Counter()
        for folder in (self._folder, self._bases):
            for partial_folder in filter(is_partial, folder.glob("*")):
                remove_tree(partial_folder)

    def folder_of(self, snapshot_id: str) -> Path:
        """Return the folder that has, or will have, the snapshot."""
        return self._folder / snapshot_id

    def ids(self) -> list[str]:
        """List the complete snapshots on this host."""
        return [folder.name for folder in _complete_folders(self._folder)]

    async def store(
        self, snapshot_id: str, base_object: str, template: TemplateVersion, tenant: str | None
    ) -> Stored:
        """Store the snapshot, after verifying or repairing every object that it depends on."""
        folder = self.folder_of(snapshot_id)
        with self._using(folder):
            async with self._lock_of(snapshot_id):
                if not folder.exists():
                    raise _gone(snapshot_id)
                manifest = SnapshotManifest.read(folder)
                if manifest.stored:
                    return manifest.stored
                await self._store_dependencies(
                    folder, manifest.captured, base_object, template, tenant
                )
                with SNAPSHOT_SECONDS.labels("store").time():
                    stored = await self._run(
                        tenant, partial(self._transfer.store_snapshot, folder, snapshot_id)
                    )
                SNAPSHOT_BYTES.inc(stored.bytes)
                with suppress(OSError):  # Without the note, a repeated request uploads again.
                    noted = manifest.model_copy(update={"stored": stored})
                    await in_thread(partial(noted.write, folder))
                return stored

    @asynccontextmanager
    async def fetched(
        self, source: SnapshotSource, template: TemplateVersion, tenant: str | None = None
    ) -> AsyncIterator[Path]:
        """Yield the snapshot's verified folder for the block, downloading it if needed."""
        folder = self.folder_of(source.id)
        with self._using(folder):
            if not folder.exists():  # A cached snapshot does not wait for its own upload.
                async with self._lock_of(source.id):
                    if not folder.exists():
                        with SNAPSHOT_SECONDS.labels("fetch").time():
                            await self._fetch(source, template, folder, tenant)
            os.utime(folder)
            yield folder

    @asynccontextmanager
    async def volume(
        self, version: str, tenant: str | None, blank_mib: int | None = None
    ) -> AsyncIterator[Path]:
        """Yield a volume's image, which stays for the block. `blank_mib` makes an empty volume."""
        volumes = self._volumes
        with self._using(volumes.folder_of(version)):
            if blank_mib:
                yield await self._run(tenant, partial(volumes.make_blank, version, blank_mib))
            else:
                yield volumes.cached(version) or await self._run(
                    tenant, lambda: volumes.cached(version) or volumes.fetch(version), version
                )

    async def store_volumes(
        self, folder: Path, versions: list[str], tenant: str | None
    ) -> dict[str, int]:
        """Upload or repair volume versions from a snapshot's or VM's folder. Return their sizes."""
        sizes = {}
        with self._using(folder):
            for version in versions:
                if not (image := drives.images_in(folder).get(version)):
                    raise _gone(folder.name)
                store = partial(self._volumes.store, version, image)
                sizes[version] = await self._run(tenant, store, version)
        return sizes

    async def template_disk(self, template: TemplateVersion, tenant: str | None) -> Path:
        """Return the template's disk, downloading it if this host does not have it."""
        sha256, worker_dir = template.disk_sha256, self._settings.worker_dir
        with _translating_template_errors():
            return cached_disk(sha256, worker_dir) or await self._run(
                tenant, partial(fetch_disk, sha256, self._objects, worker_dir)
            )

    async def clean_up(
        self, unwanted: list[str], evict_all: bool, in_transit: set[str | None]
    ) -> None:
        """Remove the snapshots that control no longer needs, and evict the least recently used.

        `evict_all` evicts everything that can be downloaded again, except the snapshots in
        `in_transit`.
        """
        by_age = sorted(_complete_folders(self._folder), key=lambda folder: folder.stat().st_mtime)
        for count, folder in zip(range(len(by_age), 0, -1), by_age, strict=True):
            is_evictable = evict_all or count > _KEPT_SNAPSHOTS or self._is_short_of_disk()
            is_evictable &= folder.name not in in_transit
            if folder.name in unwanted or (is_evictable and _is_only_a_cache(folder)):
                await self._discard(folder)
        bases = sorted(_complete_folders(self._bases), key=lambda folder: folder.stat().st_mtime)
        for folder in bases if evict_all or self._is_short_of_disk() else bases[:-_KEPT_BASES]:
            await self._discard(folder)
        for folder in self._volumes.list_evictable(evict_all or self._is_short_of_disk()):
            await self._discard(folder)

    async def _store_dependencies(
        self,
        folder: Path,
        captured: Captured,
        base_object: str,
        template: TemplateVersion,
        tenant: str | None,
    ) -> None:
        disk = await self.template_disk(template, tenant)
        with _translating_template_errors():
            await self._run(
                tenant, partial(repair_disk, template.disk_sha256, disk, self._verified)
            )
        store_boot_snapshot = partial(self._transfer.store_boot_snapshot, folder, base_object, disk)
        await self._run(tenant, store_boot_snapshot, captured.base_id)
        await self.store_volumes(folder, captured.volumes, tenant)

    async def _fetch(
        self, source: SnapshotSource, template: TemplateVersion, folder: Path, tenant: str | None
    ) -> None:
        if source.sha256 is None:
            raise _gone(source.id)
        with self._using(self._bases / source.base_id):
            base = self._find_boot_snapshot(source.base_id)
            if not base.exists():
                disk = await self.template_disk(template, tenant)

                def fetch_boot_snapshot() -> None:
                    if not base.exists():
                        self._transfer.fetch_boot_snapshot(source, disk, base)

                await self._run(tenant, fetch_boot_snapshot, source.base_id)
            os.utime(base)
            async with AsyncExitStack() as stack:
                volumes = [
                    await stack.enter_async_context(self.volume(version, tenant))
                    for version in source.volumes
                ]
                await self._run(
                    tenant, partial(self._transfer.fetch_snapshot, source, base, volumes, folder)
                )

    def _find_boot_snapshot(self, base_id: str) -> Path:
        """Return the base's folder if this host booted it, or else the folder for a download."""
        for manifest in self._settings.worker_dir.glob(f"base-snapshots/*/*/{BASE_FILE}"):
            if not is_partial(manifest.parent) and BaseManifest.read(manifest.parent).id == base_id:
                return manifest.parent
        return self._bases / base_id

    async def _run(
        self, tenant: str | None, work: Callable[[], Result], subject: str | None = None
    ) -> Result:
        """Run a transfer in one of the tenant's slots, one at a time for each `subject`.

        The slot is taken before the lock. Otherwise a tenant could hold a shared base's lock while
        waiting behind its own transfers.
        """
        async with (
            self._transfers.slot(tenant),
            self._lock_of(subject) if subject else nullcontext(),
        ):
            return await in_thread(work, self._threads)

    def _lock_of(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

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


def _complete_folders(parent: Path) -> list[Path]:
    return [folder for folder in parent.glob("*") if not is_partial(folder)]


def _is_only_a_cache(folder: Path) -> bool:
    is_abandoned = time.time() - folder.stat().st_mtime > _UNSTORED_SECONDS
    return is_abandoned or SnapshotManifest.read(folder).stored is not None


@contextmanager
def _translating_template_errors() -> Iterator[None]:
    try:
        yield
    except HostError as error:
        raise UnavailableError(Code.STORAGE_FAILED, str(error)) from error
    except OSError as error:
        raise UnavailableError(Code.STORAGE_FAILED, f"The object store failed. {error}") from error


def _too_many_transfers(host: str) -> UnavailableError:
    detail = f"Your organisation has too many transfers waiting on host {host}. Try again."
    return UnavailableError(Code.HOST_BUSY, detail)


def _gone(snapshot_id: str) -> UnavailableError:
    detail = f"The host no longer has snapshot {snapshot_id}, which was not stored. Try again."
    return UnavailableError(Code.STORAGE_FAILED, detail)
