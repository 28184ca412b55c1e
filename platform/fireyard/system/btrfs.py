"""A host's btrfs data disk: creating the disk in a file, and measuring its free space."""

import fcntl
import os
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from fireyard.model import limits
from fireyard.system.files import make_sparse_file
from fireyard.system.programs import HostError, run

MIN_DATA_DISK_GIB = 4

_FS_INFO, _FS_INFO_BYTES = 0x8400941F, 1024
_SYNC = 0x9408
_SECTOR_BYTES = 512


class NoRoomError(HostError):
    """A folder has too little free space for a data disk."""


def make_image(image: Path, size_gib: int, label: str = "", reserved_percent: int = 0) -> None:
    """Create btrfs in a sparse file, which leaves `reserved_percent` of the outer disk free."""
    # btrfs turns read-only if the file under it cannot grow, so promise no more than is free.
    outer = shutil.disk_usage(image.parent)
    usable = min(outer.free * 9 // 10, outer.free - outer.total * reserved_percent // 100)
    free_gib = max(usable, 0) // limits.GIB
    if free_gib < MIN_DATA_DISK_GIB:
        raise NoRoomError(
            f"The data disk needs {MIN_DATA_DISK_GIB} GiB, but {image.parent} has {free_gib} GiB "
            "available. Free some space."
        )
    partial = image.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    make_sparse_file(partial, min(size_gib, free_gib) * limits.GIB)
    partial.chmod(0o600)
    run("mkfs.btrfs", "--quiet", "--label", label, partial)
    partial.rename(image)


@dataclass(frozen=True)
class DiskSpace:
    """The size of a btrfs filesystem. Metadata can run out while data blocks are free."""

    total_mib: int
    free_mib: int
    free_metadata_mib: int


class DataDisk:
    """The btrfs filesystem that contains a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        info = bytearray(_FS_INFO_BYTES)
        self._control(_FS_INFO, info)
        self._sysfs = Path("/sys/fs/btrfs", str(uuid.UUID(bytes=bytes(info[16:32]))))

    def free_bytes(self) -> int:
        """Return the free space for data, counting the writes that `statfs` does not show yet.

        A write is in `bytes_may_use` while it is in the page cache, and then in `bytes_reserved`
        until its transaction is committed, up to half a minute later. Reading the counts in that
        order cannot miss a write that is moving between them.
        """
        uncommitted = self._read("data/bytes_may_use") + self._read("data/bytes_reserved")
        return max(0, shutil.disk_usage(self._folder).free - uncommitted)

    def space(self) -> DiskSpace:
        """Measure the size, and the free space for data and for metadata."""
        total, free = shutil.disk_usage(self._folder).total, self.free_bytes()
        devices = sum(int(size.read_text()) for size in self._sysfs.glob("devices/*/size"))
        chunks = sum(self._read(f"{kind}/disk_total") for kind in ("data", "metadata", "system"))
        in_chunks = self._read("metadata/total_bytes") - self._read("metadata/bytes_used")
        # New chunks of metadata are written twice.
        metadata = (
            in_chunks - self._read("global_rsv_size") + (devices * _SECTOR_BYTES - chunks) // 2
        )
        return DiskSpace(*(max(0, size) // limits.MIB for size in (total, free, metadata)))

    def commit(self) -> None:
        """Commit the filesystem's transaction, which frees the space of deleted files.

        The next automatic commit may be half a minute away.
        """
        self._control(_SYNC, bytearray(1))

    def _read(self, name: str) -> int:
        return int((self._sysfs / "allocation" / name).read_text())

    def _control(self, request: int, argument: bytearray) -> None:
        descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.ioctl(descriptor, request, argument)
        finally:
            os.close(descriptor)
