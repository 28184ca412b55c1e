"""Measuring the free space of a real btrfs filesystem."""

import re
import subprocess

import pytest

from fireyard.system.btrfs import DataDisk


@pytest.fixture
def mounted(tmp_path):
    image, folder = tmp_path / "image", tmp_path / "volume"
    folder.mkdir()
    subprocess.run(["truncate", "-s", "1G", image], check=True)
    subprocess.run(["mkfs.btrfs", "--quiet", image], check=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    yield folder
    subprocess.run(["umount", folder], check=True)
    image.unlink()


@pytest.mark.parametrize("flags", ["append", "direct"], ids=["in the page cache", "on the disk"])
def test_a_write_uses_space_before_its_transaction_is_committed(mounted, flags):
    data_disk = DataDisk(mounted)
    before = data_disk.space().free_mib

    write = ["dd", "if=/dev/zero", f"of={mounted}/file", "bs=4M", "count=25", f"oflag={flags}"]
    subprocess.run(write, check=True, capture_output=True)

    assert before - data_disk.space().free_mib >= 100
    data_disk.commit()
    assert before - data_disk.space().free_mib == pytest.approx(100, abs=10)


def test_a_volume_whose_chunks_are_all_taken_has_little_metadata_left(mounted):
    data_disk = DataDisk(mounted)
    at_first = data_disk.space()

    subprocess.run(
        ["fallocate", "-l", f"{data_disk.space().free_mib - 20}M", mounted / "all"], check=True
    )
    data_disk.commit()

    said = subprocess.check_output(["btrfs", "filesystem", "usage", "-b", mounted], text=True)
    size, used = map(int, re.search(r"Metadata,DUP: Size:(\d+), Used:(\d+)", said).groups())
    unallocated = int(re.search(r"Device unallocated:\s+(\d+)", said)[1])
    by_btrfs = (size - used + unallocated // 2) >> 20
    assert (
        by_btrfs - 16
        <= data_disk.space().free_metadata_mib
        <= by_btrfs
        < at_first.free_metadata_mib / 2
    )
