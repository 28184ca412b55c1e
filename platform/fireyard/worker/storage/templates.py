"""This host's copies of template disks and the guest bundle.

The copies are on the data disk, so that VMs can link to them.
"""

import hashlib
import os
import shutil
from io import BufferedIOBase
from pathlib import Path

import zstandard

from fireyard.model import limits
from fireyard.model.bundle import BUNDLE_FILES, GuestBundle
from fireyard.model.images import PackedDisk
from fireyard.model.templates import disk_object
from fireyard.objects import ObjectStore, put_if_absent
from fireyard.system.files import locked, new_folder, reflink, remove_tree, sha256_of
from fireyard.system.programs import HostError
from fireyard.worker.storage.archive import DamagedError
from fireyard.worker.storage.verified import VerifiedObjects
from fireyard.worker.vmm.vm import ROOT_DISK_FILE

TEMPLATES_FOLDER = "templates"

_BLOCK_BYTES = 256 * limits.KIB
_ZEROS = bytes(_BLOCK_BYTES)


def install_bundle(source: Path, worker_dir: Path) -> Path:
    """Copy the guest bundle to the data disk, and return its folder.

    Older bundles are removed. A VM that uses an older bundle has its own links to the files.
    """
    folder = worker_dir / "bundles" / GuestBundle.read(source).digest
    if not folder.exists():
        remove_tree(folder.parent)
        with new_folder(folder) as partial:
            for name in BUNDLE_FILES:
                shutil.copyfile(source / name, partial / name)
                (partial / name).chmod(0o444)
    return folder


def cached_disk(sha256: str, worker_dir: Path) -> Path | None:
    """Return the template's disk if this host has it, and count that as a use."""
    folder = worker_dir / TEMPLATES_FOLDER / sha256
    try:
        os.utime(folder)
    except FileNotFoundError:
        return None
    return folder / ROOT_DISK_FILE


def fetch_disk(sha256: str, objects: ObjectStore, worker_dir: Path) -> Path:
    """Return a template's disk, downloading and verifying it if needed. This blocks."""
    folder, key = worker_dir / TEMPLATES_FOLDER / sha256, disk_object(sha256)
    folder.parent.mkdir(exist_ok=True)
    with locked(folder.with_suffix(".lock")):
        if cached := cached_disk(sha256, worker_dir):
            return cached
        with new_folder(folder) as partial:
            packed = partial / "packed"
            try:
                with VerifiedObjects(objects, worker_dir).reading(key) as source:
                    with packed.open("xb") as copy:
                        shutil.copyfileobj(source, copy, limits.MIB)
                    _require_hash(sha256_of(packed), sha256)
            except DamagedError as error:
                raise HostError(f"Object {key} is damaged: {error}.") from error
            _unpack_sparsely(packed, partial / ROOT_DISK_FILE)
            packed.unlink()
    return folder / ROOT_DISK_FILE


def repair_disk(sha256: str, disk: Path, objects: VerifiedObjects) -> None:
    """Store the template's disk again from this host's copy, unless its object is intact."""
    key = disk_object(sha256)

    def check(source: BufferedIOBase) -> None:
        digest = hashlib.sha256()
        while block := source.read(limits.MIB):
            digest.update(block)
        _require_hash(digest.hexdigest(), sha256)

    with locked(disk.parent.with_suffix(".lock")):
        if objects.size_if_intact(key, check):
            return
        packed = disk.with_name("packed.partial")
        try:
            _pack(disk, packed)
            # The object is named by its compressed bytes, which another zstd may not reproduce.
            if sha256_of(packed) != sha256:
                raise HostError(
                    f"Object {key} is damaged, and this host cannot rebuild it. "
                    "Restore it from a backup."
                )
            with packed.open("rb") as source:
                objects.put(key, source)
        finally:
            packed.unlink(missing_ok=True)


def publish_disk(disk: Path, scratch: Path, objects: ObjectStore, worker_dir: Path) -> PackedDisk:
    """Upload a new template disk under the hash of its content, and cache it on this host."""
    packed = scratch / "packed"
    _pack(disk, packed)
    sha256 = sha256_of(packed)
    put_if_absent(objects, disk_object(sha256), packed)
    folder = worker_dir / TEMPLATES_FOLDER / sha256
    folder.parent.mkdir(exist_ok=True)
    with locked(folder.with_suffix(".lock")):
        if not folder.exists():
            with new_folder(folder) as partial:
                reflink(disk, partial / ROOT_DISK_FILE)
    return PackedDisk(sha256=sha256, bytes=packed.stat().st_size)


def _require_hash(found: str, expected: str) -> None:
    if found != expected:
        raise DamagedError(f"its SHA-256 is {found}")


def _pack(disk: Path, packed: Path) -> None:
    with disk.open("rb") as raw, packed.open("wb") as compressed:
        zstandard.ZstdCompressor(threads=2).copy_stream(raw, compressed, read_size=limits.MIB)


def _unpack_sparsely(source: Path, destination: Path) -> None:
    with source.open("rb") as packed, destination.open("xb") as disk:
        for block in zstandard.ZstdDecompressor().read_to_iter(packed, write_size=_BLOCK_BYTES):
            if _ZEROS.startswith(block):
                disk.seek(len(block), os.SEEK_CUR)
            else:
                disk.write(block)
        disk.truncate()
