"""Volume versions, in the object store and in this host's cache."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from fireyard.system.ext4 import make_ext4
from fireyard.worker.storage.cache import FolderCache, complete_folders, remove_partial_folders
from fireyard.worker.storage.download import Download
from fireyard.worker.storage.format1 import fetch_archive
from fireyard.worker.storage.lineage import VOLUME_IMAGE
from fireyard.worker.storage.manifests import keep_pack_manifest
from fireyard.worker.storage.transfers import Requester, Transfers, translating_errors
from fireyard.worker.storage.upload import LocalCopy, Uploader


class VolumeImages:
    """This host's volume images, with one folder for each version."""

    def __init__(
        self, worker_dir: Path, cache: FolderCache, transfers: Transfers, uploader: Uploader
    ) -> None:
        self._folder = worker_dir / "volumes" / "v1"
        self._cache = cache
        self._transfers = transfers
        self._uploader = uploader
        remove_partial_folders(self._folder)

    @asynccontextmanager
    async def image(
        self, version: str, requester: Requester, blank_mib: int | None = None
    ) -> AsyncIterator[Path]:
        """Yield a version's image, which stays for the block. `blank_mib` makes an empty volume."""

        async def fill() -> None:
            with translating_errors(f"volume version {version}"):
                async with self._transfers.new_folder(self._folder / version, requester) as new:
                    if blank_mib:
                        await self._make_blank(new / VOLUME_IMAGE, blank_mib, requester)
                    else:
                        await self._fetch(version, new, requester)

        async with self._cache.filled(self._folder / version, fill) as folder:
            yield folder / VOLUME_IMAGE

    async def store(self, copy: LocalCopy, requester: Requester, is_thorough: bool) -> None:
        """Store or repair a version, and keep its image in the cache."""
        with translating_errors(f"volume version {copy.id}"):
            uploaded = await self._uploader.store(copy, requester, is_thorough)

        async def link() -> None:
            async with self._transfers.new_folder(self._folder / copy.id, requester) as new:
                os.link(copy.files[VOLUME_IMAGE], new / VOLUME_IMAGE)

        with suppress(OSError):  # The version is stored, whether or not the cache has room.
            async with self._cache.filled(self._folder / copy.id, link) as folder:
                if uploaded:
                    keep_pack_manifest(folder, uploaded)

    def list_evictable(self) -> list[Path]:
        """List the folders. Any may go, because VMs and snapshots have their own links."""
        return complete_folders(self._folder)

    async def _make_blank(self, image: Path, size_mib: int, requester: Requester) -> None:
        image.touch()
        async with self._transfers.slot("download", requester):
            make = partial(make_ext4, None, image, size_mib, "-E", "lazy_journal_init=1")
            await self._transfers.run(make)

    async def _fetch(self, version: str, new: Path, requester: Requester) -> None:
        download = await Download.locate(self._transfers, "volume", version, requester)
        if download.is_manifest:
            await download.into_files(new, [VOLUME_IMAGE], partial(map, self._folder.joinpath))
        else:
            await fetch_archive(download, version, new, {VOLUME_IMAGE: None})
