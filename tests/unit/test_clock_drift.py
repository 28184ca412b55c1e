import pytest

from fireyard.worker.agent.clock import correction_ns

MS = 10**6


@pytest.mark.parametrize(
    ("guest_ms", "correction_ms"),
    [(1005, 0), (1012, 0), (1100, -95), (505, 500), (1005 + 3_600_000, 0)],
    ids=["right", "within the call's delay", "fast", "slow", "set by its owner"],
)
def test_only_a_measurable_drift_is_corrected(guest_ms, correction_ms):
    assert correction_ns(1000 * MS, guest_ms * MS, 1010 * MS) == correction_ms * MS
