from datetime import UTC, datetime

import pytest

from fireyard.model.hosts import Heartbeat, HeartbeatResponse, HostUsage, VmReport
from fireyard.worker.control_plane.inventory import InventorySchedule

CONTENT = HeartbeatResponse(time=datetime.now(UTC), remove={}, unwanted_snapshots=[])


def heartbeat(count=100, status="running", snapshots=()):
    vms = {f"vm{n}": VmReport(generation=1, status=status) for n in range(count)}
    return Heartbeat(
        host="host",
        vms=vms,
        snapshots=list(snapshots),
        has_gateway=True,
        usage=HostUsage(),
        authorities="",
        collected_after=None,
    )


def answered(response=CONTENT, clock=lambda: 0, count=100):
    inventory = InventorySchedule(clock)
    assert inventory.trim(heartbeat(count)) == heartbeat(count)
    inventory.record_response(response)
    return inventory


@pytest.mark.parametrize(
    ("count", "expected"), [(0, range(1, 61)), (100, range(10, 61, 10)), (1000, [30, 60])]
)
def test_an_unchanged_list_is_repeated_less_often_the_longer_it_is(count, expected):
    now, listed_at = 0, []
    inventory = answered(clock=lambda: now, count=count)

    while (now := now + 1) <= 60:
        if inventory.trim(heartbeat(count)).vms is not None:
            listed_at.append(now)
        inventory.record_response(CONTENT)

    assert listed_at == list(expected)


@pytest.mark.parametrize("change", [{"count": 99}, {"count": 101}, {"snapshots": ["new"]}])
def test_what_control_itself_requested_waits_for_the_next_list(change):
    assert answered().trim(heartbeat(**change)).vms is None


@pytest.mark.parametrize("status", ["broken", "stopped"])
def test_a_death_is_listed_at_once_and_only_once(status):
    inventory = answered()

    assert inventory.trim(heartbeat(status=status)) == heartbeat(status=status)
    inventory.record_response(CONTENT)
    assert inventory.trim(heartbeat(status=status)).vms is None


@pytest.mark.parametrize("answer", [{"remove": {"vm1": 1}}, {"unwanted_snapshots": ["old"]}])
def test_a_response_that_asks_for_a_removal_gets_the_list(answer):
    assert answered(CONTENT.model_copy(update=answer)).trim(heartbeat()) == heartbeat()


def test_after_an_unanswered_heartbeat_the_next_is_whole():
    inventory = answered()

    assert inventory.trim(heartbeat()).vms is None
    assert inventory.trim(heartbeat()) == heartbeat()
