"""A plain node's data disk, on real loop devices. The rehearsal runs the whole set-up."""

import hashlib
import os

import pytest

from fireyard.model import limits
from fireyard.node.data_disk import NodeDisk
from fireyard.system.files import make_sparse_file
from fireyard.system.mounts import is_mount_point, mount_holding
from fireyard.system.programs import HostError, run

SMALL = {"file_gib": 4, "reserved_percent": 0}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "node").mkdir()
    yield tmp_path / "node"
    if is_mount_point(tmp_path / "node/disk"):
        run("umount", tmp_path / "node/disk")


@pytest.fixture
def device(tmp_path):
    make_sparse_file(tmp_path / "device", 256 * limits.MIB)
    path = run("losetup", "--find", "--show", tmp_path / "device").decode().strip()
    yield type(tmp_path)(path)
    run("losetup", "--detach", path)


def digest_of(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@pytest.mark.parametrize("uses_device", [False, True])
def test_the_disk_is_made_once_kept_across_a_reboot_and_removed(folder, device, uses_device):
    disk = NodeDisk("fireyard", folder, device if uses_device else None, **SMALL)

    disk.mount()
    (folder / "disk/data/note").write_text("kept")
    disk.mount()
    run("umount", folder / "disk")
    assert not (folder / "disk/data").exists(), "a worker would start without the disk"
    disk.mount()

    assert mount_holding(folder / "disk/data").filesystem == "btrfs"
    assert (folder / "disk/data/note").read_text() == "kept"
    disk.remove()
    assert list(folder.iterdir()) == []
    disk.mount()
    assert not (folder / "disk/data/note").exists()


def write_at(offset):
    def write(device):
        with device.open("r+b") as disk:
            disk.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
            disk.write(b"somebody's data")

    return write


def partition(device):
    with device.open("r+b") as disk:
        disk.seek(446)
        disk.write(
            bytes([0, 0, 0, 0, 0x83, 0, 0, 0, 0, 8, 0, 0, 0, 8, 0, 0, *[0] * 48, 0x55, 0xAA])
        )


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (lambda device: run("mkfs.ext4", "-q", device), r"other data \(ext4\)"),
        (lambda device: run("mkfs.btrfs", "-q", device), r"other data \(btrfs\)"),
        (lambda device: run("mkfs.btrfs", "-qL", "fireyard:b", device), "labelled fireyard:b"),
        (partition, r"other data \(dos\)"),
        (write_at(5 * limits.MIB), "data of no known kind"),
        (write_at(-100), "data of no known kind"),
    ],
)
def test_a_device_that_holds_data_is_never_formatted(folder, device, fill, message):
    fill(device)
    before = digest_of(device)

    with pytest.raises(HostError, match=message):
        NodeDisk("fireyard", folder, device, **SMALL).mount()

    assert (digest_of(device), is_mount_point(folder / "disk")) == (before, False)


def test_a_blank_device_that_is_in_use_or_missing_is_refused(folder, device):
    with pytest.raises(HostError, match="not a block device"):
        NodeDisk("fireyard", folder, device.with_name("no-such-disk"), **SMALL).mount()
    with open(os.open(device, os.O_RDONLY | os.O_EXCL)), pytest.raises(HostError, match="in use"):
        NodeDisk("fireyard", folder, device, **SMALL).mount()


def test_a_changed_source_is_reported_at_once_and_not_at_the_next_reboot(folder, device):
    NodeDisk("fireyard", folder, None, **SMALL).mount()

    with pytest.raises(HostError, match=r"data is in .*disk.btrfs, and not in /dev/loop"):
        NodeDisk("fireyard", folder, device, **SMALL).mount()


def test_a_file_leaves_kubelet_its_share_of_the_disk(folder):
    with pytest.raises(HostError, match="has 0 GiB available"):
        NodeDisk("fireyard", folder, None, file_gib=4, reserved_percent=100).mount()


def test_a_node_serves_one_platform(folder):
    NodeDisk("evals", folder, None, **SMALL).mount()
    second = NodeDisk("agents", folder, None, **SMALL)

    with pytest.raises(HostError, match="labelled fireyard:evals"):
        second.mount()
    assert not second.is_own(), "removing the second platform would end the first one's VMs"
