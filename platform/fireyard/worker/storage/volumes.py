"""The versions of volumes: in the object store, and in this host's cache. All of it blocks."""

import os
from contextlib import suppress
from pathlib import Path

from fireyard.model.volumes import VOLUME_FORMAT, volume_object
from fireyard.objects import ObjectStore
from fireyard.system.ext4 import make_ext4
from fireyard.system.files import is_partial, new_folder, remove_tree
from fireyard.worker.storage.transfer import VOLUME_IMAGE, Transfer

_KEPT = 32
_STORED_BYTES = "stored-bytes"


class VolumeImages:
    def __init__(self, worker_dir: Path, objects: ObjectStore) -> None:
        self._folder = worker_dir / "volumes" / f"v{VOLUME_FORMAT}"
        self._objects = objects
        self._transfer = Transfer(objects)
        for partial in filter(is_partial, self._folder.glob("*")):
            remove_tree(partial)

    def folder_of(self, version: str) -> Path:
        return self._folder / version

    def make_blank(self, version: str, size_mib: int) -> Path:
        with new_folder(self.folder_of(version)) as partial:
            (partial / VOLUME_IMAGE).touch()
            make_ext4(None, partial / VOLUME_IMAGE, size_mib, "-E", "lazy_journal_init=1")
        return self.folder_of(version) / VOLUME_IMAGE

    def fetch(self, version: str) -> Path:
        folder = self.folder_of(version)
        if not folder.exists():
            self._transfer.fetch_volume(volume_object(version), version, folder)
        os.utime(folder)
        return folder / VOLUME_IMAGE

    def store(self, version: str, image: Path) -> int:
        """Returns the size of its object. The next sandbox here will not have to fetch it."""
        folder, key = self.folder_of(version), volume_object(version)
        with suppress(OSError, ValueError):  # A long upload outlasts the call that asked for it.
            if (size := int((folder / _STORED_BYTES).read_text())) and self._objects.exists(key):
                return size
        stored = self._transfer.store_volume(key, version, image)
        with suppress(OSError):
            if not folder.exists():
                with new_folder(folder) as partial:
                    os.link(image, partial / VOLUME_IMAGE)
            (folder / _STORED_BYTES).write_text(str(stored.bytes))
        return stored.bytes

    def list_surplus(self, keeps_none: bool) -> list[Path]:
        """VMs and snapshots have links of their own, so any may go."""
        whole = [folder for folder in self._folder.glob("*") if not is_partial(folder)]
        by_age = sorted(whole, key=lambda folder: folder.stat().st_mtime)
        return by_age if keeps_none else by_age[:-_KEPT]
