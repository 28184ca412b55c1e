from datetime import timedelta

import pytest

from fireyard.model.tenancy import CreateOrganisation
from fireyard.store.tenancy import meters, organisations
from harness.postgres import advance_database_clock

MINUTE = timedelta(minutes=1)


async def test_usage_is_exact_between_any_two_minutes(database):
    async def use(sandboxes, for_minutes):
        statement = """UPDATE organisations SET used_sandboxes = :n::int, used_vcpus = 2 * :n,
            used_memory_mib = 512 * :n, used_stored_bytes = :n * 2 ^ 30 RETURNING metered_at"""
        changed_at = await database.value(statement, n=sandboxes)
        await advance_database_clock(database, 60 * for_minutes)
        return changed_at

    await organisations.create(database, CreateOrganisation(name="acme"))
    began = await use(1, for_minutes=30)
    raised = await use(4, for_minutes=0)
    lowered = await use(3, for_minutes=200)
    since = began.replace(second=0, microsecond=0) + 10 * MINUTE
    until = since + 30 * MINUTE

    usage = await meters.between(database, "acme", since, until - MINUTE / 2)

    hours = ((raised - since) + 4 * (lowered - raised) + 3 * (until - lowered)) / (60 * MINUTE)
    assert (usage.since, usage.until, usage.starts) == (since, until, 3)
    assert usage.sandbox_hours == usage.stored_gib_hours == pytest.approx(hours)
    assert (usage.vcpu_hours, usage.memory_gib_hours) == pytest.approx((2 * hours, hours / 2))
    before = await meters.between(database, "acme", None, since)
    after = await meters.between(database, "acme", until, None)
    whole = await meters.between(database, "acme", None, None)
    assert (before.starts, after.starts, whole.starts) == (1, 0, 4)
    added = before.sandbox_hours + usage.sandbox_hours + after.sandbox_hours
    assert added == pytest.approx(
        whole.sandbox_hours - 3 * (whole.until - after.until) / 60 / MINUTE
    )
