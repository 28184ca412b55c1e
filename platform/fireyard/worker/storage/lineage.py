"""What a snapshot or a volume version descends from, among the files that this host has.

A snapshot's parent is its VM's previous save, or else the snapshot that the VM was restored from.
After the parent come the boot snapshot and the template's disk. A volume version descends from the
version on the same drive of each of these.
"""

from collections.abc import Iterator
from pathlib import Path

from fireyard.model.bundle import AGENT_DRIVE_FILE
from fireyard.worker.storage.manifests import BaseManifest, SnapshotManifest
from fireyard.worker.storage.upload import LocalCopy
from fireyard.worker.vmm import drives
from fireyard.worker.vmm.vm import (
    BASE_DISK_FILE,
    BASE_MEMORY_FILE,
    MEMORY_FILE,
    ROOT_DISK_FILE,
    STATE_FILE,
)

SNAPSHOT_FILES = (STATE_FILE, MEMORY_FILE, ROOT_DISK_FILE, AGENT_DRIVE_FILE)
VOLUME_IMAGE = "image"

# A fork's snapshot is stored with the first save of a child. This limits that for forks of forks.
_UNSTORED_GENERATIONS = 4

Parents = list[tuple[Path, SnapshotManifest]]


def find_parents(snapshots: Path, parent_id: str | None) -> Parents:
    """Return a snapshot's folder and those of its parents, as far as the first that is stored."""
    parents: Parents = []
    while parent_id and len(parents) < _UNSTORED_GENERATIONS:
        try:
            manifest = SnapshotManifest.read(snapshots / parent_id)
        except FileNotFoundError:
            break
        parents.append((snapshots / parent_id, manifest))
        parent_id = None if manifest.stored else manifest.parent
    return parents


def snapshot_copy(
    folder: Path, parents: Parents, template: LocalCopy | None, is_stored_on_demand: bool = False
) -> LocalCopy:
    """Describe a snapshot for an upload."""
    from_template = [template] if template else []
    base_files = {
        MEMORY_FILE: folder / BASE_MEMORY_FILE,
        ROOT_DISK_FILE: folder / BASE_DISK_FILE,
        AGENT_DRIVE_FILE: folder / AGENT_DRIVE_FILE,
    }
    ancestors = [
        snapshot_copy(parent, parents[1:], template, manifest.stored is None)
        for parent, manifest in parents[:1]
    ]
    if (folder / BASE_MEMORY_FILE).exists():
        base_id = BaseManifest.read(folder).id
        ancestors.append(LocalCopy("base", base_id, base_files, from_template, True))
    files = {name: folder / name for name in SNAPSHOT_FILES}
    ancestors += from_template
    return LocalCopy("snapshot", folder.name, files, ancestors, is_stored_on_demand)


def volume_copy(folder: Path, version: str, parents: Parents) -> LocalCopy:
    """Describe a volume version in a snapshot's or a VM's folder for an upload."""
    image = drives.images_in(folder)[version]
    ancestors: list[LocalCopy] = []
    for earlier, is_stored_on_demand in _earlier_images(folder, image.stem, parents):
        earlier_id = earlier.suffix[1:]
        if earlier_id not in (version, *(known.id for known in ancestors)):
            files = {VOLUME_IMAGE: earlier}
            ancestors.insert(
                0, LocalCopy("volume", earlier_id, files, ancestors[:], is_stored_on_demand)
            )
    return LocalCopy("volume", version, {VOLUME_IMAGE: image}, ancestors)


def _earlier_images(folder: Path, drive: str, parents: Parents) -> Iterator[tuple[Path, bool]]:
    """Yield the drive's earlier images, oldest first, and whether each is a fork's."""
    for image in drives.first_images_of(folder, drive):
        yield image, False
    for parent, manifest in reversed(parents):
        for image in parent.glob(f"{drive}.*"):
            yield image, manifest.stored is None
