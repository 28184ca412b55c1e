"""The small files that say what a snapshot's folder, or a base's, is."""

import os
from pathlib import Path
from typing import Literal, Self

from fireyard.model.fields import Model
from fireyard.model.snapshots import Captured, Stored
from fireyard.system.files import write_atomically
from fireyard.worker.vmm.vm import BASE_DISK_FILE, BASE_FILE, BASE_MEMORY_FILE

_SNAPSHOT_FILE = "snapshot.json"


class BaseManifest(Model):
    """Two boots never give the same memory, so each base has an id of its own."""

    format_version: Literal[1] = 1
    id: str
    guest_bundle: str
    template_disk: str | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / BASE_FILE).read_bytes())

    def write(self, folder: Path) -> None:
        write_atomically(folder / BASE_FILE, self.model_dump_json(), durable=False)

    def found_on(self, folder: Path, memory: Path, disk: Path) -> None:
        """Make these files the base of whatever is restored from the folder."""
        os.link(memory, folder / BASE_MEMORY_FILE)
        os.link(disk, folder / BASE_DISK_FILE)
        self.write(folder)


class SnapshotManifest(Model):
    format_version: Literal[1] = 1
    captured: Captured
    stored: Stored | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / _SNAPSHOT_FILE).read_bytes())

    def write(self, folder: Path) -> None:
        write_atomically(folder / _SNAPSHOT_FILE, self.model_dump_json())
