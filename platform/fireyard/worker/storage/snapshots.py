"""The snapshots on this host. Once a snapshot is stored, its folder is only a cache."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from fireyard.model.errors import Code, UnavailableError
from fireyard.model.snapshots import UNSTORED_SECONDS, Captured, SnapshotSource, StoreSnapshot
from fireyard.model.storage import sha256_in
from fireyard.model.templates import TemplateVersion
from fireyard.packs.errors import DamagedError
from fireyard.worker.metrics import SNAPSHOT_SECONDS
from fireyard.worker.storage import format1, lineage
from fireyard.worker.storage.cache import FolderCache, complete_folders, remove_partial_folders
from fireyard.worker.storage.download import Download
from fireyard.worker.storage.manifests import (
    BaseManifest,
    SnapshotManifest,
    Stored,
    keep_pack_manifest,
    list_boot_snapshots,
)
from fireyard.worker.storage.templates import TemplateDisks
from fireyard.worker.storage.transfers import Requester, Transfers, translating_errors
from fireyard.worker.storage.upload import Uploader
from fireyard.worker.storage.volumes import VolumeImages
from fireyard.worker.vmm import drives, jail


class LocalSnapshots:
    """Stores, fetches and removes this host's snapshots, each with its volume versions."""

    def __init__(
        self,
        worker_dir: Path,
        cache: FolderCache,
        transfers: Transfers,
        uploader: Uploader,
        templates: TemplateDisks,
        volumes: VolumeImages,
    ) -> None:
        self._worker_dir = worker_dir
        self._folder = worker_dir / "snapshots" / "v1"
        self._old_bases = worker_dir / "fetched-bases" / "v1"
        self._cache = cache
        self._transfers = transfers
        self._uploader = uploader
        self._templates = templates
        self._volumes = volumes
        self.ids: list[str] = []
        """The complete snapshots that the last clean-up left."""
        for folder in (self._folder, self._old_bases):
            remove_partial_folders(folder)

    def folder_of(self, snapshot_id: str) -> Path:
        """Return the folder that has, or will have, the snapshot."""
        return self._folder / snapshot_id

    async def store(self, request: StoreSnapshot, template_id: str | None, tenant: str) -> None:
        """Store a snapshot and the listed volume versions, as changes to the previous save."""
        folder, requester = (
            self.folder_of(request.snapshot_id),
            Requester(tenant, request.is_background),
        )
        with self._cache.using(folder), SNAPSHOT_SECONDS.labels("store").time():
            if not folder.exists():
                raise _gone(folder.name)
            manifest = SnapshotManifest.read(folder)
            parent_id, is_thorough = manifest.parent, request.is_thorough
            await self.store_volumes(folder, request.volumes, parent_id, requester, is_thorough)
            with translating_errors(f"snapshot {folder.name}"):
                parents = lineage.find_parents(self._folder, parent_id)
                template = self._templates.local_copy(template_id)
                copy = lineage.snapshot_copy(folder, parents, template)
                uploaded = await self._uploader.store(copy, requester, is_thorough)
            with suppress(OSError):  # Without the note, the folder is only kept for longer.
                await self._transfers.run(partial(_note_stored, folder, manifest, uploaded))

    async def store_volumes(
        self,
        folder: Path,
        versions: list[str],
        parent_id: str | None,
        requester: Requester,
        is_thorough: bool = True,
    ) -> None:
        """Store or repair volume versions from a snapshot's or a VM's folder."""
        if not set(versions) <= set(drives.versions_in(folder)):
            raise _gone(folder.name)
        parents = lineage.find_parents(self._folder, parent_id)
        for version in versions:
            copy = lineage.volume_copy(folder, version, parents)
            await self._volumes.store(copy, requester, is_thorough)

    @asynccontextmanager
    async def fetched(
        self, source: SnapshotSource, template: TemplateVersion, tenant: str | None
    ) -> AsyncIterator[Path]:
        """Yield the snapshot's verified folder for the block, downloading it if needed."""
        fetch = partial(self._fetch, source, template.disk_sha256, Requester(tenant))
        async with self._cache.filled(self.folder_of(source.id), fetch) as folder:
            yield folder

    async def clean_up(
        self,
        unwanted: Collection[str],
        parent_ids: Collection[str | None],
        in_transit: Collection[str | None],
        evict_all: bool,
    ) -> None:
        """Remove the snapshots that control no longer needs, and evict from the cache.

        `parent_ids` are the snapshots that VMs will compare their next saves with. They stay unless
        `evict_all` is set, which evicts all that can be downloaded again, except for `in_transit`.
        """

        def sort_folders() -> tuple[list[Path], list[Path], list[Path]]:
            present = complete_folders(self._folder)
            parents = {
                folder
                for parent_id in (() if evict_all else parent_ids)
                for folder, _ in lineage.find_parents(self._folder, parent_id)
            }
            doomed, evictable = (
                [],
                [*self._volumes.list_evictable(), *complete_folders(self._old_bases)],
            )
            for folder in set(present) - parents:
                if folder.name in unwanted:
                    doomed.append(folder)
                elif folder.name not in in_transit and _is_only_a_cache(folder):
                    evictable.append(folder)
            return present, doomed, evictable

        present, doomed, evictable = await asyncio.to_thread(sort_folders)
        for folder in doomed:
            await self._cache.discard(folder)
        self.ids = [folder.name for folder in present if folder not in doomed]
        await self._cache.evict(evictable, evict_all)

    async def _fetch(self, source: SnapshotSource, template_id: str, requester: Requester) -> None:
        if source.sha256 is None:
            raise _gone(source.id)
        folder = self.folder_of(source.id)
        with SNAPSHOT_SECONDS.labels("fetch").time(), translating_errors(f"snapshot {source.id}"):
            async with self._transfers.new_folder(folder, requester) as new:
                await self._download(source, template_id, new, requester)
                for slot, version in enumerate(source.volumes):
                    async with self._volumes.image(version, requester) as image:
                        drives.link_image(image, new, slot, version)
                BaseManifest(id=source.base_id, guest_bundle=source.traits.guest_bundle).write(new)
                jail.make_read_only(new)
                manifest = SnapshotManifest(captured=Captured(**vars(source)), stored=Stored())
                await self._transfers.run(partial(manifest.write, new))

    async def _download(
        self, source: SnapshotSource, template_id: str, new: Path, requester: Requester
    ) -> None:
        download = await Download.locate(self._transfers, "snapshot", source.id, requester)
        if source.base_object:
            async with self._old_base(source, source.base_object, template_id, requester) as base:
                return await format1.fetch_snapshot(download, source, base, new)
        if sha256_in(download.key) != source.sha256:
            raise DamagedError(download.key, "it is not the manifest that was recorded")
        template = self._templates.folder / template_id
        return await download.into_files(
            new, lineage.SNAPSHOT_FILES, lambda ids: [*map(self.folder_of, ids), template]
        )

    @asynccontextmanager
    async def _old_base(
        self, source: SnapshotSource, object_id: str, template_id: str, requester: Requester
    ) -> AsyncIterator[Path]:
        """Yield the boot snapshot of a snapshot that release 0.1.0 stored."""
        folder = self._old_bases / source.base_id
        for booted_here, manifest in list_boot_snapshots(self._worker_dir).items():
            if manifest.id == source.base_id:
                folder = booted_here

        async def fetch() -> None:
            disk = await self._templates.get(template_id, requester)
            download = await Download.locate(self._transfers, "base", object_id, requester)
            async with self._transfers.new_folder(folder, requester) as new:
                await format1.fetch_boot_snapshot(download, source.base_id, disk, new)
                BaseManifest(id=source.base_id, guest_bundle=source.traits.guest_bundle).write(new)
                jail.make_read_only(new)

        async with self._cache.filled(folder, fetch):
            yield folder


def _note_stored(folder: Path, manifest: SnapshotManifest, uploaded: bytes | None) -> None:
    if uploaded:
        keep_pack_manifest(folder, uploaded)
    manifest.model_copy(update={"stored": Stored()}).write(folder)


def _is_only_a_cache(folder: Path) -> bool:
    is_abandoned = time.time() - folder.stat().st_mtime > UNSTORED_SECONDS
    return is_abandoned or SnapshotManifest.read(folder).stored is not None


def _gone(snapshot_id: str) -> UnavailableError:
    detail = f"The host no longer has snapshot {snapshot_id}, which was not stored. Try again."
    return UnavailableError(Code.STORAGE_FAILED, detail)
