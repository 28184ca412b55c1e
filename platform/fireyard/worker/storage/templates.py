"""This host's copies of template disks and the guest bundle.

The copies are on the data disk, so that VMs can link to them.
"""

import shutil
from functools import partial
from pathlib import Path

from fireyard.model.bundle import BUNDLE_FILES, GuestBundle
from fireyard.model.errors import Code, ConflictError, UnavailableError
from fireyard.system.files import new_folder, reflink, remove_tree
from fireyard.worker.storage import format1
from fireyard.worker.storage.cache import FolderCache, remove_partial_folders
from fireyard.worker.storage.download import Download
from fireyard.worker.storage.manifests import keep_pack_manifest
from fireyard.worker.storage.transfers import Requester, Transfers, translating_errors
from fireyard.worker.storage.upload import LocalCopy, Uploader
from fireyard.worker.vmm.vm import ROOT_DISK_FILE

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
    """Downloads and publishes template disks. `TemplateCache` evicts them."""

    def __init__(
        self, worker_dir: Path, cache: FolderCache, transfers: Transfers, uploader: Uploader
    ) -> None:
        self.folder = worker_dir / TEMPLATES_FOLDER
        self._cache = cache
        self._transfers = transfers
        self._uploader = uploader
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
        self, disk: Path, disk_id: str, parent_id: str | None, requester: Requester
    ) -> None:
        """Store a new template's disk as a change to its parent's, and keep it on this host."""
        ancestors = list(filter(None, [self.local_copy(parent_id)]))
        with translating_errors(f"template disk {disk_id}"):
            async with self._transfers.new_folder(self.folder / disk_id, requester) as new:
                await self._transfers.run(partial(reflink, disk, new / ROOT_DISK_FILE))
                copy = LocalCopy("disk", disk_id, {ROOT_DISK_FILE: new / ROOT_DISK_FILE}, ancestors)
                if not (uploaded := await self._uploader.store(copy, requester)):
                    raise OSError(f"An earlier run of the job has stored other bytes as {disk_id}.")
                keep_pack_manifest(new, uploaded)

    async def _fetch(self, disk_id: str, requester: Requester) -> None:
        with translating_errors(f"template disk {disk_id}"):
            download = await Download.locate(self._transfers, "disk", disk_id, requester)
            async with self._transfers.new_folder(self.folder / disk_id, requester) as new:
                if download.is_manifest:
                    ancestors = partial(map, self.folder.joinpath)
                    await download.into_files(new, [ROOT_DISK_FILE], ancestors)
                else:
                    await format1.fetch_disk(download, disk_id, new)
