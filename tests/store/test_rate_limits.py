from contextlib import suppress

import pytest

from fireyard.control.tenancy.rate_limits import RateLimiter
from fireyard.model.errors import RateLimitError
from harness.control import ManualClock


class StoppedClock(ManualClock):
    def monotonic(self):
        return self._advanced


@pytest.fixture
async def clock(database):
    """Time passes only when a test says so, in the database too."""
    await database.value(
        """CREATE OR REPLACE FUNCTION test_clock.now() RETURNS timestamptz LANGUAGE sql
        AS $$ SELECT '2030-01-01Z'::timestamptz + by FROM test_clock.advanced $$"""
    )
    return StoppedClock(database)


async def count_admitted(replicas, per_second):
    admitted = 0
    for replica in replicas * 2 * per_second:
        with suppress(RateLimitError):
            await replica.admit("tenant", per_second)
            admitted += 1
    return admitted


@pytest.mark.parametrize("per_second", [1, 3, 7, 200])
@pytest.mark.parametrize("replicas", [1, 3])
async def test_replicas_together_admit_the_limit(database, clock, replicas, per_second):
    limiters = [RateLimiter(database, clock) for _ in range(replicas)]

    burst = await count_admitted(limiters, per_second)
    await clock.advance(60)

    assert (burst, await count_admitted(limiters, per_second)) == (per_second, per_second)
    await limiters[0].admit("another", per_second)


async def test_a_refusal_says_when_the_next_request_is_admitted(database, clock):
    limiter = RateLimiter(database, clock)
    await limiter.admit("tenant", 1)
    await clock.advance(0.75)

    with pytest.raises(RateLimitError) as refusal:
        await limiter.admit("tenant", 1)
    await clock.advance(0.25)

    assert refusal.value.retry_after == pytest.approx(0.25, abs=1e-4)
    await limiter.admit("tenant", 1)
