"""Free space on a host's data disk. btrfs can run out of metadata while data blocks are free."""

import fcntl
import os
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from fireyard.model import limits

_FS_INFO, _FS_INFO_BYTES = 0x8400941F, 1024
_SYNC = 0x9408
_SECTOR_BYTES = 512


@dataclass(frozen=True)
class DiskSpace:
    """The size of a btrfs filesystem, and how much is free for data and for metadata."""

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

    def space(self) -> DiskSpace:
        """Measure the free space, counting writes that are still in the page cache."""
        usage = shutil.disk_usage(self._folder)
        # `usage` does not include writes that are still only in the page cache.
        free = usage.free - self._read("data/bytes_may_use")
        devices = sum(int(size.read_text()) for size in self._sysfs.glob("devices/*/size"))
        chunks = sum(self._read(f"{kind}/disk_total") for kind in ("data", "metadata", "system"))
        in_chunks = self._read("metadata/total_bytes") - self._read("metadata/bytes_used")
        # New chunks of metadata are written twice.
        metadata = (
            in_chunks - self._read("global_rsv_size") + (devices * _SECTOR_BYTES - chunks) // 2
        )
        return DiskSpace(*(max(0, size) // limits.MIB for size in (usage.total, free, metadata)))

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
