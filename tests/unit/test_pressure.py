from hypothesis import given
from hypothesis import strategies as st

from fireyard.system.btrfs import DiskSpace
from fireyard.worker.usage.pressure import HostBudget, VmFootprint, assess

LEVELS = ["none", "tight", "short", "critical"]
ROOMY = DiskSpace(total_mib=10**6, free_mib=10**6, free_metadata_mib=10**5)


@st.composite
def footprints(draw):
    promised = draw(st.integers(128, 4096))
    return VmFootprint(promised, draw(st.integers(0, promised)), draw(st.integers(0, 4096)), 0)


guests = st.dictionaries(st.text("abc", min_size=1), footprints(), max_size=8)


@given(guests)
def test_with_no_overcommit_memory_is_never_short(vms):
    budget = HostBudget(sum(vm.allocated_mib for vm in vms.values()), False, 1024)

    assert assess(vms, ROOMY, budget).pressure == "none"


@given(guests, st.integers(0, 50_000), st.integers(0, 5000))
def test_less_room_is_never_less_pressure_and_is_critical_before_a_save_would_fail(vms, free, less):
    budget = HostBudget(10**6, False, 1024)
    more_free, less_free = (
        assess(vms, DiskSpace(100_000, mib, 10**5), budget) for mib in (free + less, free)
    )

    assert LEVELS.index(less_free.pressure) >= LEVELS.index(more_free.pressure)
    if any(vm.memory_mib > free for vm in vms.values()):
        assert (less_free.pressure, less_free.short_of) == ("critical", "disk")


def test_the_heaviest_are_those_that_use_most_of_what_is_short():
    vms = {"memory": VmFootprint(1024, 1000, 40, 40), "disk": VmFootprint(1024, 40, 4000, 4000)}
    vms["idle"] = VmFootprint(1024, 10, 0, 0)

    assert assess(vms, ROOMY, HostBudget(1100, True, 1024)).heaviest == ["memory", "disk"]
    no_metadata = assess(vms, DiskSpace(10**6, 10**6, 300), HostBudget(10**6, False, 1024))
    assert (no_metadata.short_of, no_metadata.heaviest) == ("metadata", ["disk", "memory"])


def test_room_is_kept_to_save_the_memory_that_a_guest_has_released():
    room, budget = DiskSpace(10**5, 20_000, 10**4), HostBudget(10**6, False, 1024)

    assert assess({"a": VmFootprint(32_768, 1024, 0, 0)}, room, budget).pressure == "none"
    shrunk = VmFootprint(32_768, 1024, 0, 0, released_mib=29_000)
    assert assess({"a": shrunk}, room, budget).short_of == "disk"
