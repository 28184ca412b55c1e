"""What is on a VM's volume drives.

Beside the jail, and in a snapshot, each drive that is in use has a file named `<drive>.<version>`.
It is an immutable image of what the drive last held. While the drive still shares all its blocks
with that, it is the same version, and need not be stored again.
"""

import os
from pathlib import Path

from fireyard.model.ids import new_id
from fireyard.system.extents import share_all_blocks
from fireyard.system.files import reflink, reflink_over
from fireyard.worker.vmm.vm import VOLUME_FILES, Vm


def images_in(folder: Path) -> dict[str, Path]:
    """By version."""
    return {image.suffix[1:]: image for image in list_images(folder)}


def list_images(folder: Path) -> list[Path]:
    return [image for name in VOLUME_FILES for image in folder.glob(f"{name}.*")]


def versions_in(folder: Path) -> list[str]:
    return [image.suffix[1:] for image in list_images(folder)]


def link_image(image: Path, folder: Path, slot: int, version: str) -> None:
    os.link(image, folder / f"{VOLUME_FILES[slot]}.{version}")


def load(vm: Vm, slot: int, version: str, image: Path) -> None:
    """A VMM that is already running must then be told that the drive has grown."""
    reflink_over(image, vm.jail / VOLUME_FILES[slot])
    link_image(image, vm.folder, slot, version)


def load_all(vm: Vm, snapshot: Path) -> None:
    for slot, image in enumerate(list_images(snapshot)):
        load(vm, slot, image.suffix[1:], image)


def note_changes(vm: Vm) -> None:
    """Give each drive that has been written a new version. The VM must be paused, or ended."""
    present = vm.folder / "volume.partial"
    for known in list_images(vm.folder):
        present.unlink(missing_ok=True)
        reflink(vm.jail / known.stem, present)
        if not share_all_blocks(present, known):
            # Cut off between these, it has a version that nobody has heard of, and so is harmless.
            present.replace(known.rename(known.with_suffix(f".{new_id()}")))
    present.unlink(missing_ok=True)


def save_all(vm: Vm, snapshot: Path) -> None:
    note_changes(vm)
    for image in list_images(vm.folder):
        os.link(image, snapshot / image.name)


def forget_all(vm: Vm) -> None:
    for image in list_images(vm.folder):
        image.unlink()
