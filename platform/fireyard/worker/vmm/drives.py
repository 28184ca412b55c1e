"""The volume versions on a VM's drives.

For each drive in use, the VM's folder and each snapshot have a file named `<drive>.<version>`. That
file is an immutable image of the drive's last known content. While the drive shares all its blocks
with the image, the version is unchanged and need not be stored again.
"""

import os
from pathlib import Path

from fireyard.model.ids import new_id
from fireyard.system.extents import share_all_blocks
from fireyard.system.files import reflink, reflink_over
from fireyard.worker.vmm.vm import BASE_PREFIX, VOLUME_FILES, Vm


def images_in(folder: Path) -> dict[str, Path]:
    """Map each volume version in a VM's or snapshot's folder to its image."""
    return {image.suffix[1:]: image for image in list_images(folder)}


def list_images(folder: Path) -> list[Path]:
    """List the volume images in a VM's or snapshot's folder, in drive order."""
    return [image for name in VOLUME_FILES for image in folder.glob(f"{name}.*")]


def versions_in(folder: Path) -> list[str]:
    """List the volume versions in a VM's or snapshot's folder, in drive order."""
    return [image.suffix[1:] for image in list_images(folder)]


def link_image(image: Path, folder: Path, slot: int, version: str) -> None:
    """Record in `folder` that the drive in `slot` has this version and image."""
    os.link(image, folder / f"{VOLUME_FILES[slot]}.{version}")


def load(vm: Vm, slot: int, version: str, image: Path) -> None:
    """Put a volume's image on a drive. A running VMM then needs `Driver.announce_size`."""
    reflink_over(image, vm.jail / VOLUME_FILES[slot])
    link_image(image, vm.folder, slot, version)


def keep_first_image(vm: Vm, slot: int, version: str, image: Path) -> None:
    """Keep the version that a drive began with, as the parent of the volume's first save."""
    os.link(image, vm.folder / f"{BASE_PREFIX}{VOLUME_FILES[slot]}.{version}")


def first_images_of(folder: Path, drive: str) -> list[Path]:
    """Return what `keep_first_image` kept for a drive, in a VM's or snapshot's folder."""
    return list(folder.glob(f"{BASE_PREFIX}{drive}.*"))


def load_all(vm: Vm, snapshot: Path) -> None:
    """Put each of a snapshot's volumes on its drive."""
    for slot, image in enumerate(list_images(snapshot)):
        load(vm, slot, image.suffix[1:], image)


def version_changed_drives(vm: Vm) -> None:
    """Give a new version to each drive that was written. The VM must be paused or stopped."""
    present = vm.folder / "volume.partial"
    for known in list_images(vm.folder):
        present.unlink(missing_ok=True)
        reflink(vm.jail / known.stem, present)
        if not share_all_blocks(present, known):
            # A crash between the two renames is harmless: nothing refers to the new version yet.
            present.replace(known.rename(known.with_suffix(f".{new_id()}")))
    present.unlink(missing_ok=True)


def save_all(vm: Vm, snapshot: Path) -> None:
    """Link the current version of each drive into a snapshot. The VM must not be running."""
    version_changed_drives(vm)
    for image in list_images(vm.folder):
        os.link(image, snapshot / image.name)


def forget_all(vm: Vm) -> None:
    """Remove the VM's volume images, so that the VM has no volume versions to save."""
    for image in list_images(vm.folder):
        image.unlink()
