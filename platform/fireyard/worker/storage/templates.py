"""This host's copies of template disks and the guest bundle.

The copies are on the data disk, so that VMs can link to them.
"""

import asyncio
import logging
import shutil
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

from fireyard.model.bundle import BUNDLE_FILES, GuestBundle
from fireyard.model.errors import Code, ConflictError, UnavailableError
from fireyard.packs.errors import DamagedError
from fireyard.packs.moves import copy_shared
from fireyard.system.files import discard_folder, new_folder, reflink, remove_tree
from fireyard.worker.storage import format1
from fireyard.worker.storage.cache import FolderCache, remove_partial_folders
from fireyard.worker.storage.download import Download
from fireyard.worker.storage.manifests import (
    keep_pack_manifest,
    list_boot_snapshots,
    read_pack_manifest,
)
from fireyard.worker.storage.transfers import Requester, Transfers, translating_errors
from fireyard.worker.storage.upload import LocalCopy, Uploader
from fireyard.worker.vmm.vm import ROOT_DISK_FILE

log = logging.getLogger(__name__)

TEMPLATES_FOLDER = "templates"


def install_bundle(source: Path, worker_dir: Path) -> Path:
    """Copy the guest bundle to the data disk, and return its folder.

    Older bundles are removed. A VM that uses an older bundle has its own links to the files.
    """
    folder = worker_dir / "bundles" / GuestBundle.read(source).digest
    if not folder.exists():
        remove_tree(folder.parent)
        with new_folder(folder) as unfinished:
            for name in BUNDLE_FILES:
                shutil.copyfile(source / name, unfinished / name)
                (unfinished / name).chmod(0o444)
    return folder


class TemplateDisks:
    """Downloads and publishes template disks. `TemplateCache` chooses which to evict."""

    def __init__(
        self, worker_dir: Path, cache: FolderCache, transfers: Transfers, uploader: Uploader
    ) -> None:
        self.folder = worker_dir / TEMPLATES_FOLDER
        self._cache = cache
        self._transfers = transfers
        self._uploader = uploader
        self._descendants = worker_dir / "template-descendants"
        """For each ancestor of a cached disk, a link to one such disk."""
        self._descendants.mkdir(exist_ok=True)
        remove_partial_folders(self.folder)

    async def get(self, disk_id: str, requester: Requester) -> Path:
        """Return a template's disk, downloading it if this host does not have it."""
        # Other tenants may wait for the same disk, so it does not queue behind this tenant's work.
        apart = Requester(("templates", requester.tenant), requester.is_background)
        try:
            fetch = partial(self._fetch, disk_id, apart)
            async with self._cache.filled(self.folder / disk_id, fetch) as folder:
                return folder / ROOT_DISK_FILE
        except ConflictError as error:  # The request is sound, and another host may have the disk.
            raise UnavailableError(Code.STORAGE_FAILED, error.detail) from error

    def local_copy(self, disk_id: str | None) -> LocalCopy | None:
        """Describe a template's disk as the ancestor of a save, if this host has the disk."""
        if disk_id and (disk := self.folder / disk_id / ROOT_DISK_FILE).exists():
            return LocalCopy("disk", disk_id, {ROOT_DISK_FILE: disk})
        return None

    async def publish(
        self,
        disk: Path,
        disk_id: str,
        parent_id: str | None,
        requester: Requester,
        has_moves: bool = False,
    ) -> None:
        """Store a new template's disk as a change to its parent's, and keep it on this host.

        Set `has_moves` if the disk was not made by changing a copy of the parent.
        """
        ancestors = list(filter(None, [self.local_copy(parent_id)]))
        with translating_errors(f"template disk {disk_id}"):
            async with self._transfers.new_folder(self.folder / disk_id, requester) as new:
                await self._transfers.run(partial(reflink, disk, new / ROOT_DISK_FILE))
                files = {ROOT_DISK_FILE: new / ROOT_DISK_FILE}
                copy = LocalCopy("disk", disk_id, files, ancestors, has_moves=has_moves)
                if not (uploaded := await self._uploader.store(copy, requester)):
                    raise OSError(f"An earlier run of the job has stored other bytes as {disk_id}.")
                await self._transfers.run(partial(keep_pack_manifest, new, uploaded))
                if has_moves and parent_id:
                    await self._transfers.run(partial(_share_blocks, new, self.folder / parent_id))
                await self._transfers.run(partial(self._note_ancestors, new, disk_id))

    async def evict(self, disk_id: str) -> None:
        """Remove a disk and its boot snapshots, which share the disk's blocks."""

        def remove_dependants() -> None:
            for folder, manifest in list_boot_snapshots(self.folder.parent).items():
                if manifest.template_disk == disk_id:
                    remove_tree(discard_folder(folder))
            for link in self._descendants.iterdir():
                if link.readlink().name == disk_id:
                    link.unlink()

        log.info("evicting template disk %s", disk_id)
        await self._cache.discard(self.folder / disk_id)
        await asyncio.to_thread(remove_dependants)

    async def _fetch(self, disk_id: str, requester: Requester) -> None:
        def find_relatives(ancestors: list[str]) -> list[Path]:
            places = product([disk_id, *ancestors], [self.folder, self._descendants])
            return [(folder / name).resolve() for name, folder in places]

        with translating_errors(f"template disk {disk_id}"):
            download = await Download.locate(self._transfers, "disk", disk_id, requester)
            async with self._transfers.new_folder(self.folder / disk_id, requester) as new:
                if download.is_manifest:
                    await download.into_files(new, [ROOT_DISK_FILE], find_relatives, has_moves=True)
                    await self._transfers.run(partial(self._note_ancestors, new, disk_id))
                else:
                    await format1.fetch_disk(download, disk_id, new)

    def _note_ancestors(self, folder: Path, disk_id: str) -> None:
        """Let a download of an ancestor, or of any of its descendants, start from this disk."""
        for ancestor in read_pack_manifest(folder).ancestors:
            with suppress(FileExistsError):
                (self._descendants / ancestor).symlink_to(Path("..", TEMPLATES_FOLDER, disk_id))


def _share_blocks(new: Path, parent: Path) -> None:
    with (
        suppress(FileNotFoundError, DamagedError),  # The parent has just been evicted.
        (parent / ROOT_DISK_FILE).open("rb") as source,
        (new / ROOT_DISK_FILE).open("r+b") as file,
    ):
        ours, theirs = read_pack_manifest(new), read_pack_manifest(parent)
        extents = ours.files[ROOT_DISK_FILE].extents
        copy_shared(extents, ROOT_DISK_FILE, ours, file.fileno(), theirs, source.fileno())
