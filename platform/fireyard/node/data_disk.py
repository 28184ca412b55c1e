"""The node's btrfs data disk, on a named device or in a loop file.

The filesystem's label names the platform. A device with that label is reused, a blank device is
formatted, and any other device is left alone.
"""

import errno
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from fireyard.model import limits
from fireyard.system.btrfs import make_image
from fireyard.system.mounts import is_mount_point
from fireyard.system.programs import HostError, run

# Data with no signature, such as a plain dm-crypt volume, shows as non-zero bytes at either end.
_END_BYTES = 16 * limits.MIB
_RELEASE_SECONDS = 120
_FOLDERS = {"data": 0o700, "gateway": 0o755}


@dataclass(frozen=True)
class NodeDisk:
    """A platform's data disk, which is mounted at `disk` inside `folder`."""

    platform: str
    folder: Path
    device: Path | None
    file_gib: int
    reserved_percent: int = 15
    """Kubelet evicts pods when less than this share of the node's disk is free."""

    def mount(self) -> None:
        """Mount the data disk, creating it first if necessary. Safe to repeat."""
        if not is_mount_point(self._mount_point):
            self._create_if_absent()
            self._require_own(self._source)
            self._mount_point.mkdir(exist_ok=True)
            options = "noatime,discard=async" + ("" if self.device else ",loop")
            run("mount", "-t", "btrfs", "-o", options, self._source, self._mount_point)
        self._require_own(self._mounted_device())
        self._require_unchanged_source()
        # The worker's and the gateway's pods wait for these folders, which exist only on the disk.
        for name, mode in _FOLDERS.items():
            (self._mount_point / name).mkdir(mode, exist_ok=True)

    def is_own(self) -> bool:
        """Return whether this platform's data disk is mounted."""
        return is_mount_point(self._mount_point) and self._has_label(self._mounted_device())

    def remove(self) -> None:
        """Unmount the data disk, and delete its file or make its device blank again."""
        device = self._mounted_device()
        run("umount", self._mount_point)
        self._mount_point.rmdir()
        if self._file.exists():
            self._file.unlink()
        else:
            _zero_ends(device)

    @property
    def _mount_point(self) -> Path:
        return self.folder / "disk"

    @property
    def _file(self) -> Path:
        return self.folder / "disk.btrfs"

    @property
    def _source(self) -> Path:
        return self.device or self._file

    @property
    def _label(self) -> str:
        return f"fireyard:{self.platform}"

    def _mounted_device(self) -> Path:
        return Path(run("findmnt", "-no", "SOURCE", self._mount_point).decode().split()[0])

    def _create_if_absent(self) -> None:
        if self.device is None:
            if not self._file.exists():
                make_image(self._file, self.file_gib, self._label, self.reserved_percent)
        elif not self.device.is_block_device():
            raise HostError(f"{self.device} is not a block device on this node. Run `lsblk`.")
        elif self._file.exists():
            raise self._source_changed(self._file)
        elif not _signatures(self.device):
            _require_blank(self.device)
            run("mkfs.btrfs", "--quiet", "--label", self._label, self.device)

    def _require_unchanged_source(self) -> None:
        mounted = self._file if self._file.exists() else self._mounted_device()
        if mounted.resolve() != self._source.resolve():
            raise self._source_changed(mounted)

    def _source_changed(self, current: Path) -> HostError:
        return HostError(
            f"The node's data is in {current}, and not in {self._source}. Put dataDevice back as "
            f"it was. To change the disk, first drain the node and remove {self.folder}."
        )

    def _has_label(self, source: Path) -> bool:
        return {"type": "btrfs", "label": self._label} in _signatures(source)

    def _require_own(self, source: Path) -> None:
        if not self._has_label(source):
            found = ", ".join(
                " labelled ".join(filter(None, (it["type"], it["label"])))
                for it in _signatures(source)
            )
            raise HostError(
                f"{source} holds other data ({found or 'of no known kind'}), and was not changed. "
                "Name a blank device in dataDevice, or use another node."
            )


def _signatures(source: Path) -> list[dict[str, str]]:
    # Without --all or --offset, wipefs only lists what it recognises.
    listed = run("wipefs", "--no-act", "--json", "--output", "TYPE,LABEL", source)
    return list(json.loads(listed or "{}").get("signatures", []))


def _is_in_use(device: Path) -> bool:
    try:
        os.close(os.open(device, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return True
    return False


def _require_blank(device: Path) -> None:
    if _is_in_use(device):
        raise HostError(f"{device} is in use, and was not changed. Run `lsblk {device}`.")
    with device.open("rb") as disk:
        ends = [os.pread(disk.fileno(), _END_BYTES, at) for at in _starts_of_ends(disk.fileno())]
    if any(end.strip(b"\0") for end in ends):
        raise HostError(
            f"{device} holds data of no known kind, and was not changed. If nothing on the device "
            f"is needed, run `blkdiscard --zeroout {device}` on the node."
        )


def _zero_ends(device: Path) -> None:
    # A worker's pod that is still ending keeps the filesystem open, and would write to it again.
    deadline = time.monotonic() + _RELEASE_SECONDS
    while _is_in_use(device) and time.monotonic() < deadline:
        time.sleep(1)
    with open(os.open(device, os.O_RDWR | os.O_EXCL), "r+b", buffering=0) as disk:
        for start in _starts_of_ends(disk.fileno()):
            os.pwrite(disk.fileno(), bytes(_END_BYTES), start)
        os.fsync(disk.fileno())


def _starts_of_ends(descriptor: int) -> tuple[int, int]:
    return 0, max(0, os.lseek(descriptor, 0, os.SEEK_END) - _END_BYTES)
