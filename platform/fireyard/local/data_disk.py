"""The workers' btrfs data disk: the data folder's own filesystem, or a loop-mounted sparse file."""

from pathlib import Path

from fireyard.local.layout import DataDir
from fireyard.system.btrfs import NoRoomError, make_image
from fireyard.system.mounts import is_mount_point, mount_holding
from fireyard.system.programs import HostError, run


def mount_data_disk(data: DataDir, size_gib: int) -> None:
    """Create and mount the data disk, unless the data folder is already on suitable btrfs."""
    data.volume.mkdir(mode=0o700, exist_ok=True)
    image = _image_of(data)
    if is_mount_point(data.volume) if image.exists() else _can_hold_jails(data.volume):
        return
    if not image.exists():
        try:
            make_image(image, size_gib)
        except NoRoomError as error:
            raise HostError(f"{error} Or run `fireyard up --data-dir OTHER_FOLDER`.") from None
    # With discard, space that a sandbox frees returns to the filesystem that holds the image.
    run("mount", "-t", "btrfs", "-o", "loop,noatime,discard=async", image, data.volume)


def unmount_data_disk(data: DataDir) -> None:
    """Unmount the data disk if Fireyard created it. A filesystem that the user mounted stays."""
    if _image_of(data).exists() and is_mount_point(data.volume):
        run("umount", data.volume)


def _image_of(data: DataDir) -> Path:
    return data.root / "volume.btrfs"


def _can_hold_jails(path: Path) -> bool:
    mount = mount_holding(path)
    # The jailer puts device nodes and a copy of Firecracker in each jail.
    return mount.filesystem == "btrfs" and mount.options.isdisjoint({"nodev", "noexec", "ro"})
