"""Fetching what release 0.1.0 stored. See `fireyard.packs.format1`."""

import os
from pathlib import Path

from fireyard.model.bundle import AGENT_DRIVE_FILE
from fireyard.model.snapshots import SnapshotSource
from fireyard.packs import format1
from fireyard.packs.errors import DamagedError
from fireyard.worker.storage.download import Download
from fireyard.worker.vmm.vm import (
    BASE_DISK_FILE,
    BASE_MEMORY_FILE,
    MEMORY_FILE,
    ROOT_DISK_FILE,
    STATE_FILE,
)

_PACKED = "packed"


async def fetch_archive(
    download: Download, archive_id: str, folder: Path, references: format1.References
) -> str:
    """Download an archive, and unpack it in `folder`. Return the archive's SHA-256."""

    def unpack() -> str:
        with (folder / _PACKED).open("rb") as source:
            (folder / _PACKED).unlink()
            return format1.unpack_archive(download.key, source, archive_id, folder, references)

    await download.into_file(folder / _PACKED)
    return await download.run(unpack)


async def fetch_disk(download: Download, sha256: str, folder: Path) -> None:
    """Download a template's disk into `folder`."""

    def unpack() -> None:
        with (folder / _PACKED).open("rb") as source:
            format1.verify_disk(download.key, source, sha256)
        format1.unpack_disk(folder / _PACKED, folder / ROOT_DISK_FILE)
        (folder / _PACKED).unlink()

    await download.into_file(folder / _PACKED)
    await download.run(unpack)


async def fetch_boot_snapshot(
    download: Download, base_id: str, template_disk: Path, folder: Path
) -> None:
    """Download a boot snapshot, which is a difference from the template's disk, into `folder`."""
    references = {BASE_MEMORY_FILE: None, BASE_DISK_FILE: template_disk, AGENT_DRIVE_FILE: None}
    await fetch_archive(download, base_id, folder, references)


async def fetch_snapshot(
    download: Download, source: SnapshotSource, base: Path, folder: Path
) -> None:
    """Download a snapshot, which is a difference from the boot snapshot `base`, into `folder`."""
    for name in (BASE_MEMORY_FILE, BASE_DISK_FILE, AGENT_DRIVE_FILE):
        os.link(base / name, folder / name)
    references = {
        STATE_FILE: None,
        MEMORY_FILE: folder / BASE_MEMORY_FILE,
        ROOT_DISK_FILE: folder / BASE_DISK_FILE,
    }
    if await fetch_archive(download, source.id, folder, references) != source.sha256:
        raise DamagedError(download.key, "its checksum is not the one that was recorded")
