import pytest

from fireyard.control.sandboxes.idle_policy import due_action
from fireyard.store.lifecycle.activity import IdleFacts

GRACE = 300
JUST_USED = {
    "id": "box",
    "state": "running",
    "operation": None,
    "is_quarantined": False,
    "host_is_lost": False,
    "idle": {"pause_after": 10, "suspend_after": 100, "delete_after": 1000},
    "idle_seconds": 0,
    "has_expired": False,
    "has_timed_out": False,
    "may_save": True,
    "checkpoint_every": 60,
    "unsaved_seconds": 0,
    "is_saved_since_pause": False,
    "seconds_since_outage": None,
}


def action(**facts):
    return due_action(IdleFacts(**JUST_USED | facts), GRACE)


@pytest.mark.parametrize(("state", "actions"), [
    ("running", [None, "pause", "suspend", "delete"]),
    ("paused", [None, None, "suspend", "delete"]),
    ("suspended", [None, None, None, "delete"]),
    ("failed", [None, None, None, "delete"]),
    ("deleted", [None, None, None, None]),
])  # fmt: skip
def test_the_latest_stage_that_has_been_reached_applies(state, actions):
    assert [action(state=state, idle_seconds=s) for s in (10, 11, 101, 1001)] == actions


def test_a_stage_that_is_left_out_never_comes():
    assert action(idle={"suspend_after": None}, idle_seconds=1e9) is None


def test_only_the_end_of_a_lifetime_interrupts_an_operation():
    assert action(operation="save", idle_seconds=1001, has_timed_out=True) is None
    assert action(operation="save", has_expired=True) == "expire"


def test_a_quarantined_sandbox_is_suspended_but_never_deleted():
    facts = {"is_quarantined": True, "has_expired": True, "idle_seconds": 1001}

    assert action(state="paused", **facts) == "suspend"
    assert action(state="suspended", **facts) is None


def test_a_sandbox_on_a_lost_host_can_only_be_deleted():
    assert action(host_is_lost=True, idle_seconds=101, has_timed_out=True) is None
    assert action(host_is_lost=True, idle_seconds=1001) == "delete"


def test_idle_time_counts_from_the_end_of_an_outage():
    assert action(idle_seconds=1001, seconds_since_outage=0) is None
    assert action(idle_seconds=1001, seconds_since_outage=11) == "pause"


def test_nothing_expires_just_after_an_outage():
    assert action(has_expired=True, seconds_since_outage=GRACE - 1) is None
    assert action(has_expired=True, seconds_since_outage=GRACE) == "expire"


@pytest.mark.parametrize(("facts", "expected"), [
    ({"has_timed_out": True}, "time_out"),
    ({"has_timed_out": True, "state": "paused"}, "time_out"),
    ({"has_timed_out": True, "may_save": False}, "pause"),
    ({"has_timed_out": True, "may_save": False, "state": "paused"}, None),
    ({"idle_seconds": 101, "may_save": False}, "pause"),
])  # fmt: skip
def test_a_sandbox_that_cannot_be_saved_yet_is_paused_instead(facts, expected):
    assert action(**facts) == expected
