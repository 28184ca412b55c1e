import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fireyard.system.btrfs import Room, Volume
from fireyard.worker.pressure import Budget, Footprint, assess

LEVELS = ["none", "tight", "short", "critical"]
ROOMY = Room(total_mib=10**6, free_mib=10**6, free_metadata_mib=10**5)


@st.composite
def footprints(draw):
    promised = draw(st.integers(128, 4096))
    return Footprint(promised, draw(st.integers(0, promised)), draw(st.integers(0, 4096)), 0)


guests = st.dictionaries(st.text("abc", min_size=1), footprints(), max_size=8)


@given(guests)
def test_with_no_overcommit_memory_is_never_short(vms):
    budget = Budget(sum(vm.promised_mib for vm in vms.values()), False, 1024)

    assert assess(vms, ROOMY, budget).pressure == "none"


@given(guests, st.integers(0, 50_000), st.integers(0, 5000))
def test_less_room_is_never_less_pressure_and_is_critical_before_a_save_would_fail(vms, free, less):
    budget = Budget(10**6, False, 1024)
    more_free, less_free = (
        assess(vms, Room(100_000, mib, 10**5), budget) for mib in (free + less, free)
    )

    assert LEVELS.index(less_free.pressure) >= LEVELS.index(more_free.pressure)
    if any(vm.memory_mib > free for vm in vms.values()):
        assert (less_free.pressure, less_free.short_of) == ("critical", "disk")


def test_the_heaviest_are_those_that_use_most_of_what_is_short():
    vms = {"memory": Footprint(1024, 1000, 40, 40), "disk": Footprint(1024, 40, 4000, 4000)}
    vms["idle"] = Footprint(1024, 10, 0, 0)

    assert assess(vms, ROOMY, Budget(1100, True, 1024)).heaviest == ["memory", "disk"]
    no_metadata = assess(vms, Room(10**6, 10**6, 300), Budget(10**6, False, 1024))
    assert (no_metadata.short_of, no_metadata.heaviest) == ("metadata", ["disk", "memory"])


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


def test_a_volume_whose_chunks_are_all_taken_has_little_metadata_left(mounted):
    volume = Volume(mounted)
    at_first = volume.room()
    with (mounted / "unflushed").open("wb") as file:
        file.write(bytes(100 << 20))
    assert at_first.free_mib - volume.room().free_mib >= 100

    subprocess.run(
        ["fallocate", "-l", f"{volume.room().free_mib - 20}M", mounted / "all"], check=True
    )
    volume.commit()

    said = subprocess.check_output(["btrfs", "filesystem", "usage", "-b", mounted], text=True)
    size, used = map(int, re.search(r"Metadata,DUP: Size:(\d+), Used:(\d+)", said).groups())
    unallocated = int(re.search(r"Device unallocated:\s+(\d+)", said)[1])
    by_btrfs = (size - used + unallocated // 2) >> 20
    assert (
        by_btrfs - 16
        <= volume.room().free_metadata_mib
        <= by_btrfs
        < at_first.free_metadata_mib / 2
    )
