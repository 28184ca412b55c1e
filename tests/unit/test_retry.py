"""The shared retry loop."""

import math

import pytest

from fireyard.serving.retry import retry


def failing(times, error=ConnectionError):
    errors = [error] * times

    async def call():
        if errors:
            raise errors.pop()
        return "done"

    return call


def is_outage(error):
    return isinstance(error, ConnectionError)


@pytest.mark.parametrize(
    ("max_interval", "expected"), [(None, [2, 2, 2, 2, 2]), (6, [2, 3, 4.5, 6, 6])]
)
async def test_the_interval_grows_only_up_to_a_given_maximum(monkeypatch, max_interval, expected):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr("asyncio.sleep", sleep)

    result = await retry(
        failing(5), when=is_outage, timeout=math.inf, interval=2, max_interval=max_interval
    )

    assert (result, waits) == ("done", expected)


@pytest.mark.parametrize(("error", "timeout"), [(ValueError, math.inf), (ConnectionError, 0)])
async def test_an_unexpected_error_or_a_timeout_ends_the_retries(error, timeout):
    with pytest.raises(error):
        await retry(failing(1, error), when=is_outage, timeout=timeout)
