"""Copying snapshots, bases and volumes between folders and the object store. Every call blocks."""

import errno
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fireyard.model import limits
from fireyard.model.bundle import AGENT_DRIVE_FILE
from fireyard.model.errors import Code, ConflictError, UnavailableError
from fireyard.model.snapshots import Captured, SnapshotSource, Stored, base_object, snapshot_object
from fireyard.system.files import new_folder
from fireyard.worker.storage.archive import DamagedError, Packer, References, unpack, verify
from fireyard.worker.storage.manifests import BaseManifest, SnapshotManifest
from fireyard.worker.storage.verified import VerifiedObjects
from fireyard.worker.vmm import drives, jail
from fireyard.worker.vmm.vm import (
    BASE_DISK_FILE,
    BASE_MEMORY_FILE,
    MEMORY_FILE,
    ROOT_DISK_FILE,
    STATE_FILE,
)

VOLUME_IMAGE = "image"


class ArchiveTransfer:
    """Packs local files into archive objects, and unpacks archive objects into new folders."""

    def __init__(self, objects: VerifiedObjects) -> None:
        self._objects = objects

    def store_boot_snapshot(self, folder: Path, object_id: str, template_disk: Path) -> None:
        """Store the base of the snapshot in `folder`, unless its object is already intact."""
        references = _base_references(template_disk)
        files, base_id = _files_in(folder, references), BaseManifest.read(folder).id
        self._put_unless_intact(base_object(object_id), base_id, files, references)

    def store_snapshot(self, folder: Path, snapshot_id: str) -> Stored:
        """Upload the snapshot's differences from its base."""
        key = snapshot_object(snapshot_id)
        with _translating_errors(key):
            references = _snapshot_references(folder)
            return self._put(key, snapshot_id, _files_in(folder, references), references)

    def fetch_boot_snapshot(
        self, source: SnapshotSource, template_disk: Path, folder: Path
    ) -> None:
        """Download a snapshot's boot snapshot into the new `folder`."""
        key = base_object(str(source.base_object))
        with _translating_errors(key), new_folder(folder) as partial:
            self._get(key, source.base_id, partial, _base_references(template_disk))
            BaseManifest(id=source.base_id, guest_bundle=source.traits.guest_bundle).write(partial)
            jail.make_read_only(partial)

    def store_volume(self, key: str, version: str, image: Path) -> int:
        """Store a volume version, unless its object is already intact. Return the object's size."""
        return self._put_unless_intact(key, version, {VOLUME_IMAGE: image}, {VOLUME_IMAGE: None})

    def fetch_volume(self, key: str, version: str, folder: Path) -> None:
        """Download a volume version into the new `folder`."""
        with _translating_errors(key), new_folder(folder) as partial:
            self._get(key, version, partial, {VOLUME_IMAGE: None})

    def fetch_snapshot(
        self, source: SnapshotSource, base: Path, volumes: list[Path], folder: Path
    ) -> None:
        """Download a snapshot into the new `folder`. Its base and volumes must be local."""
        key = snapshot_object(source.id)
        with _translating_errors(key), new_folder(folder) as partial:
            jail.link_boot_snapshot(base, partial)
            os.link(base / AGENT_DRIVE_FILE, partial / AGENT_DRIVE_FILE)
            if self._get(key, source.id, partial, _snapshot_references(partial)) != source.sha256:
                raise DamagedError("its checksum is not the one that was recorded")
            for slot, image in enumerate(volumes):
                drives.link_image(image, partial, slot, source.volumes[slot])
            jail.make_read_only(partial)
            captured = Captured(**vars(source))
            stored = Stored(sha256=str(source.sha256), bytes=source.bytes)
            SnapshotManifest(captured=captured, stored=stored).write(partial)

    def _put_unless_intact(
        self, key: str, archive_id: str, files: Mapping[str, Path], references: References
    ) -> int:
        with _translating_errors(key):
            size = self._objects.size_if_intact(key, lambda data: verify(data, archive_id, files))
            return size or self._put(key, archive_id, files, references).bytes

    def _put(
        self, key: str, archive_id: str, files: Mapping[str, Path], references: References
    ) -> Stored:
        packer = Packer(archive_id, files, references)
        with io.BufferedReader(packer, limits.MIB) as source:
            self._objects.put(key, source)
        return Stored(sha256=packer.sha256, bytes=packer.size)

    def _get(self, key: str, archive_id: str, folder: Path, references: References) -> str:
        with ExitStack() as stack:
            try:
                source = stack.enter_context(self._objects.reading(key))
            except FileNotFoundError as error:
                raise DamagedError("it is missing") from error
            return unpack(source, archive_id, _files_in(folder, references), references)


def _base_references(template_disk: Path) -> References:
    return {BASE_MEMORY_FILE: None, BASE_DISK_FILE: template_disk, AGENT_DRIVE_FILE: None}


def _snapshot_references(folder: Path) -> References:
    return {
        STATE_FILE: None,
        MEMORY_FILE: folder / BASE_MEMORY_FILE,
        ROOT_DISK_FILE: folder / BASE_DISK_FILE,
    }


def _files_in(folder: Path, references: References) -> Mapping[str, Path]:
    return {name: folder / name for name in references}


@contextmanager
def _translating_errors(key: str) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        detail = f"The object {key} cannot be used: {error}. Restore it from a backup."
        raise ConflictError(Code.SNAPSHOT_DAMAGED, detail) from error
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise UnavailableError(
                Code.NO_CAPACITY, f"The host's data disk has no room for {key}. Try again later."
            ) from error
        raise UnavailableError(Code.STORAGE_FAILED, f"The object store failed. {error}") from error
