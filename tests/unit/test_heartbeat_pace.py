import pytest

from fireyard.control.workers.heartbeat_interval import HeartbeatInterval


@pytest.mark.parametrize(("hosts", "seconds"), [(1, 0.02), (100, 2), (200, 4), (5000, 5)])
def test_more_hosts_wait_longer_but_only_for_a_third_of_the_silence(hosts, seconds):
    pace = HeartbeatInterval(silence_seconds=15, clock=lambda: 0)

    waits = [pace.hear(f"host-{number}") for _ in range(2) for number in range(hosts)]

    assert waits[-1] == seconds


def test_hosts_that_have_gone_no_longer_slow_the_rest():
    now = 0
    pace = HeartbeatInterval(silence_seconds=15, clock=lambda: now)
    for number in range(200):
        pace.hear(f"host-{number}")

    now = 15
    assert pace.hear("host-0") == 4
    now = 16
    assert pace.hear("host-1") == 0.04
