"""The files that describe a local folder: its snapshot, its base, and its stored manifest."""

import hashlib
import os
from pathlib import Path
from typing import Literal, Self

from fireyard.model.fields import Model
from fireyard.model.snapshots import Captured
from fireyard.packs.manifest import Manifest
from fireyard.system.files import is_partial, write_atomically
from fireyard.worker.vmm.vm import BASE_DISK_FILE, BASE_FILE, BASE_MEMORY_FILE

_SNAPSHOT_FILE = "snapshot.json"
_PACK_MANIFEST_FILE = "manifest"


class BaseManifest(Model):
    """The content of base.json. Two boots never give the same memory, so each has its own id."""

    format_version: Literal[1] = 1
    id: str
    guest_bundle: str
    template_disk: str | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the manifest in a VM's, snapshot's or base's folder."""
        return cls.model_validate_json((folder / BASE_FILE).read_bytes())

    def write(self, folder: Path) -> None:
        """Write the manifest into `folder`, without syncing it to disk."""
        write_atomically(folder / BASE_FILE, self.model_dump_json(), durable=False)

    def set_boot_snapshot(self, folder: Path, memory: Path, disk: Path) -> None:
        """Make `memory` and `disk` the base of every VM that is restored from `folder`."""
        os.link(memory, folder / BASE_MEMORY_FILE)
        os.link(disk, folder / BASE_DISK_FILE)
        self.write(folder)


class Stored(Model):
    """Marks a snapshot as being in the object store. Release 0.1.0 put details here."""


class SnapshotManifest(Model):
    """The content of snapshot.json. `stored` is set once the snapshot has been uploaded."""

    format_version: Literal[1] = 1
    captured: Captured
    stored: Stored | None = None
    parent: str | None = None
    """The snapshot that this one is stored as a change to. See `lineage`."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the manifest in a snapshot's folder."""
        return cls.model_validate_json((folder / _SNAPSHOT_FILE).read_bytes())

    def write(self, folder: Path) -> None:
        """Write the manifest into `folder`, and sync it to disk."""
        write_atomically(folder / _SNAPSHOT_FILE, self.model_dump_json())


def list_boot_snapshots(worker_dir: Path) -> dict[Path, BaseManifest]:
    """Return the folder and manifest of each complete boot snapshot that this host has made."""
    folders = (file.parent for file in worker_dir.glob(f"base-snapshots/*/*/{BASE_FILE}"))
    return {folder: BaseManifest.read(folder) for folder in folders if not is_partial(folder)}


def keep_pack_manifest(folder: Path, encoded: bytes) -> None:
    """Keep the stored manifest of a folder's files, so that a download can start from the files."""
    (folder / _PACK_MANIFEST_FILE).write_bytes(hashlib.sha256(encoded).digest() + encoded)


def read_pack_manifest(folder: Path) -> Manifest:
    """Return what `keep_pack_manifest` kept. Raise `DamagedError` if a crash cut it short."""
    content = (folder / _PACK_MANIFEST_FILE).read_bytes()
    return Manifest.decode(content[:32].hex(), content[32:])
