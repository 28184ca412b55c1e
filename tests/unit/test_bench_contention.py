"""The noisy-tenant benchmarks' method can report a miss."""

import threading
from contextlib import contextmanager, nullcontext
from itertools import count

import pytest

from fireyard.bench.contention import Samples, compare, judge, repeating, sample_steadily


@pytest.mark.parametrize(("slow", "is_met"), [(5, True), (6, False)])
def test_the_target_is_for_the_95th_percentile(slow, is_met):
    disturbed = Samples([3.0] * (100 - slow) + [3.1] * slow)

    assert judge("", Samples([1.0] * 100), disturbed).is_met is is_met


def test_one_failed_request_is_a_miss_however_quick_it_was():
    errors = []

    @contextmanager
    def abuse():
        errors.append(ConnectionResetError())
        yield

    def probe():
        if errors:
            raise errors.pop()
        return 1.0

    row = compare("", lambda: sample_steadily(probe, 40, 0), nullcontext(), abuse())

    assert (row.ratio, row.failures, row.is_met) == (1, 1, False)


def test_probes_keep_starting_while_earlier_probes_are_stuck():
    all_started, numbers = threading.Barrier(5, timeout=60), count(1)

    def probe():
        all_started.wait()
        return next(numbers)

    assert sorted(sample_steadily(probe, 5, 0.001).seconds) == [1, 2, 3, 4, 5]


def test_a_load_that_breaks_fails_its_scenario():
    with pytest.raises(ZeroDivisionError), repeating([lambda: 1 / 0], 1):
        pass
