from datetime import UTC, datetime

import pytest

from fireyard.model.hosts import Heartbeat, HeartbeatResponse, HostUsage, VmReport
from fireyard.worker.roll_call import RollCall

CONTENT = HeartbeatResponse(
    time=datetime.now(UTC), remove={}, unwanted_snapshots=[], may_omit_vms=True
)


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


def answered(orders=CONTENT, clock=lambda: 0, count=100):
    roll_call = RollCall(clock)
    assert roll_call.shorten(heartbeat(count)) == heartbeat(count)
    roll_call.note_answer(orders)
    return roll_call


@pytest.mark.parametrize(
    ("count", "expected"), [(0, range(1, 61)), (100, range(10, 61, 10)), (1000, [30, 60])]
)
def test_an_unchanged_list_is_repeated_less_often_the_longer_it_is(count, expected):
    now, listed_at = 0, []
    roll_call = answered(clock=lambda: now, count=count)

    while (now := now + 1) <= 60:
        if roll_call.shorten(heartbeat(count)).vms is not None:
            listed_at.append(now)
        roll_call.note_answer(CONTENT)

    assert listed_at == list(expected)


@pytest.mark.parametrize("change", [{"count": 99}, {"count": 101}, {"snapshots": ["new"]}])
def test_what_control_itself_ordered_waits_for_the_next_list(change):
    assert answered().shorten(heartbeat(**change)).vms is None


@pytest.mark.parametrize("status", ["broken", "stopped"])
def test_a_death_is_listed_at_once_and_only_once(status):
    roll_call = answered()

    assert roll_call.shorten(heartbeat(status=status)) == heartbeat(status=status)
    roll_call.note_answer(CONTENT)
    assert roll_call.shorten(heartbeat(status=status)).vms is None


@pytest.mark.parametrize(
    "answer", [{"may_omit_vms": False}, {"remove": {"vm1": 1}}, {"unwanted_snapshots": ["old"]}]
)
def test_an_older_control_or_one_that_wants_a_change_gets_the_list(answer):
    assert answered(CONTENT.model_copy(update=answer)).shorten(heartbeat()) == heartbeat()


def test_after_an_unanswered_heartbeat_the_next_is_whole():
    roll_call = answered()

    assert roll_call.shorten(heartbeat()).vms is None
    assert roll_call.shorten(heartbeat()) == heartbeat()
