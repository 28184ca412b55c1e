"""The pure functions that decide things."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fireyard import HostInfo, UnavailableError
from fireyard.control.scheduling.rank import rank_hosts, spread_children
from fireyard.local.vmm_choice import choose_vmm
from fireyard.model.hosts import HostUsage
from fireyard.model.sandboxes import MachineSize
from fireyard.system.programs import HostError

small = st.integers(0, 8)
hosts = st.builds(
    HostInfo,
    memory_mib=small,
    used_memory_mib=small,
    max_sandboxes=small,
    used_sandboxes=small,
    status=st.sampled_from(["in_service", "in_service", "draining"]),
    pooled_vms=st.just(0),
    pooled_memory_mib=st.just(0),
    usage=st.none(),
)


@given(st.lists(hosts, max_size=6), st.integers(1, 4))
def test_placement_offers_exactly_the_hosts_with_room_and_the_fullest_first(fleet, memory_mib):
    ranked = rank_hosts(fleet, MachineSize(vcpus=1, memory_mib=memory_mib, disk_mib=1))

    for host in fleet:
        overfull = host.used_memory_mib + memory_mib > host.memory_mib
        has_room = not overfull and host.used_sandboxes + 1 <= host.max_sandboxes
        assert (host in ranked) == (has_room and host.is_ready and host.status == "in_service")
    free = [(not host.has_gateway, host.memory_mib - host.used_memory_mib) for host in ranked]
    assert free == sorted(free)


def test_a_copy_a_booted_base_and_room_beside_the_pools_each_count_for_more_than_fullness():
    def host(name, used_memory_mib, **more):
        facts = {"is_ready": True, "has_gateway": True, "memory_mib": 8, "max_sandboxes": 8}
        return HostInfo.model_construct(
            name=name, used_memory_mib=used_memory_mib, used_sandboxes=0, **facts, **more
        )

    fleet = [
        host("pooled", 6, pooled_memory_mib=2),
        host("full", 5),
        host("booted", 1, usage=HostUsage(bases=["shape"])),
        host("copy", 0),
        host("pressed", 7, usage=HostUsage(pressure="tight")),
    ]

    size = MachineSize(vcpus=1, memory_mib=1, disk_mib=1)
    ranked = rank_hosts(fleet, size, "copy", with_boot_snapshot="shape")
    assert [host.name for host in ranked] == ["copy", "booted", "full", "pooled"]


@given(st.lists(hosts, max_size=6, unique_by=lambda host: host.name), st.integers(1, 6))
def test_a_fork_is_refused_only_if_its_children_cannot_all_fit(fleet, count):
    room = {
        host.name: min(
            host.memory_mib - host.used_memory_mib, host.max_sandboxes - host.used_sandboxes
        )
        for host in fleet
        if host.is_ready and host.status == "in_service"
    }
    size = MachineSize(vcpus=1, memory_mib=1, disk_mib=1)

    if sum(max(0, places) for places in room.values()) < count:
        with pytest.raises(UnavailableError):
            spread_children(fleet, size, count, "")
    else:
        places = spread_children(fleet, size, count, "")
        assert len(places) == count
        assert all(places.count(name) <= room[name] for name in places)


def failing(*_):
    raise HostError("it failed")


def never(*_):
    pytest.fail("nothing may touch KVM or the network here")


def found():
    return Path("/programs")


def test_auto_takes_firecracker_only_after_a_real_boot():
    booted = []

    assert choose_vmm(None, lambda: None, found, booted.append).vmm == "firecracker"
    assert booted == [found()]


@pytest.mark.parametrize(
    "steps",
    [
        (lambda: "it failed", never, never),
        (lambda: None, failing, never),
        (lambda: None, found, failing),
    ],
    ids=["no CPU flag", "no release", "no boot"],
)
def test_auto_falls_back_to_qemu_and_says_why(steps):
    choice = choose_vmm(None, *steps)

    assert (choice.vmm, choice.why_not_firecracker) == ("qemu", "it failed")


def test_a_vmm_that_is_asked_for_is_never_swapped_for_the_other():
    assert choose_vmm("qemu", never, never, never).vmm == "qemu"
    with pytest.raises(HostError, match="no flag"):
        choose_vmm("firecracker", lambda: "no flag", never, never)
