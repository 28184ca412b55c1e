"""Volume versions, in the object store and in this host's cache. Every call blocks."""

import os
from contextlib import suppress
from pathlib import Path

from fireyard.model.volumes import VOLUME_FORMAT, volume_object
from fireyard.system.ext4 import make_ext4
from fireyard.system.files import is_partial, new_folder, remove_tree
from fireyard.worker.storage.transfer import VOLUME_IMAGE, ArchiveTransfer

_KEPT = 32


class VolumeImages:
    """This host's cache of volume images, with one folder for each version."""

    def __init__(self, worker_dir: Path, transfer: ArchiveTransfer) -> None:
        self._folder = worker_dir / "volumes" / f"v{VOLUME_FORMAT}"
        self._transfer = transfer
        for partial in filter(is_partial, self._folder.glob("*")):
            remove_tree(partial)

    def folder_of(self, version: str) -> Path:
        """Return the folder that has, or will have, the version's image."""
        return self._folder / version

    def make_blank(self, version: str, size_mib: int) -> Path:
        """Create an empty ext4 volume as `version`, and return its image."""
        with new_folder(self.folder_of(version)) as partial:
            (partial / VOLUME_IMAGE).touch()
            make_ext4(None, partial / VOLUME_IMAGE, size_mib, "-E", "lazy_journal_init=1")
        return self.folder_of(version) / VOLUME_IMAGE

    def cached(self, version: str) -> Path | None:
        """Return the version's image if this host has it, and count that as a use."""
        folder = self.folder_of(version)
        if not folder.exists():
            return None
        os.utime(folder)
        return folder / VOLUME_IMAGE

    def fetch(self, version: str) -> Path:
        """Download the version, and return its image."""
        self._transfer.fetch_volume(volume_object(version), version, self.folder_of(version))
        return self.folder_of(version) / VOLUME_IMAGE

    def store(self, version: str, image: Path) -> int:
        """Store or repair the version's object, cache the image, and return the object's size."""
        size = self._transfer.store_volume(volume_object(version), version, image)
        if not self.folder_of(version).exists():
            with suppress(OSError), new_folder(self.folder_of(version)) as partial:
                os.link(image, partial / VOLUME_IMAGE)
        return size

    def list_evictable(self, evict_all: bool) -> list[Path]:
        """List the folders to evict. Any may go, because VMs and snapshots have their own links."""
        complete = [folder for folder in self._folder.glob("*") if not is_partial(folder)]
        by_age = sorted(complete, key=lambda folder: folder.stat().st_mtime)
        return by_age if evict_all else by_age[:-_KEPT]
