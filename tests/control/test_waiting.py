"""Creates that queue for quota or capacity."""

import asyncio
import math
import time

import pytest

from fireyard import (
    AsyncClient,
    AsyncSandbox,
    AuthenticationError,
    InvalidRequestError,
    RateLimitError,
    UnavailableError,
)
from fireyard.store.fleet import unmet_demand
from harness.waiting import PATIENCE_SECONDS

QUEUED = "SELECT count(*) FROM waiting_creates WHERE is_queued AND leased_until > now()"


@pytest.fixture
async def small(start_control):
    """Control with one host that has room for two sandboxes."""
    control = await start_control()
    await control.add_worker(memory_mib=1024)
    return control


async def until(check):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not await check():
            await asyncio.sleep(0.02)


async def until_queued(control, count):
    async def has_that_many():
        return await control.database.value(QUEUED) == count

    await until(has_that_many)


async def enqueue(control, client=None, **options):
    before = await control.database.value(QUEUED)
    waiting = asyncio.create_task(control.create(client, wait=math.inf, **options))
    await until_queued(control, before + 1)
    return waiting


async def test_creates_wait_for_quota_in_order(control):
    tenant = await control.new_tenant("acme", max_sandboxes=1)
    running = await control.create(tenant, wait=60)
    first, second = await enqueue(control, tenant), await enqueue(control, tenant)

    assert (await control.create(wait=60)).info.state == "running", "others are not held up"
    assert (await unmet_demand.measure(control.database)).total_mib == 0, "no host would help"
    await running.delete()
    running = await first
    assert not second.done()
    await running.delete()
    assert (await second).info.state == "running"
    assert await control.database.value("SELECT count(*) FROM waiting_creates") == 0


async def test_free_room_goes_to_the_tenant_that_has_least(small):
    greedy, modest = await small.new_tenant("greedy"), await small.new_tenant("modest")
    held = await AsyncSandbox.create_batch(2, client=greedy)
    earlier = [await enqueue(small, greedy) for _ in range(3)]
    later = await enqueue(small, modest)

    await held[0].delete()
    await later

    assert [waiting.done() for waiting in earlier] == [False] * 3
    for waiting in earlier:
        waiting.cancel()


async def test_a_waiting_batch_is_demand_and_starts_on_a_new_host(small):
    waiting = asyncio.create_task(AsyncSandbox.create_batch(6, client=small.client, wait=600))
    await until_queued(small, 1)
    await small.advance(120)  # A request that had only failed would no longer count.
    await until_queued(small, 1)

    unmet = await unmet_demand.measure(small.database)
    assert (unmet.total_mib, unmet.queued_mib) == (6 * 512, 6 * 512)
    await small.add_worker()
    assert len(await waiting) == 6
    assert (await unmet_demand.measure(small.database)).total_mib == 0


async def test_a_retry_after_a_restart_keeps_its_place(small):
    held = await AsyncSandbox.create_batch(2, client=small.client)
    request = {"json": {"wait": 600}, "headers": {"Idempotency-Key": "first"}}
    cut_off = asyncio.create_task(small.http.post("/v1/sandboxes", **request))
    await until_queued(small, 1)
    second = await enqueue(small, AsyncClient(small.url, small.api_key, retry_seconds=0))

    small.drop_connections()  # The SDK retries for as long as `wait` allows, and so returns first.
    await asyncio.wait([cut_off])
    assert cut_off.exception()
    await asyncio.sleep(0.3)
    await until_queued(small, 1)
    retry = asyncio.create_task(small.http.post("/v1/sandboxes", **request))
    await until_queued(small, 2)
    await held[0].delete()

    assert (await retry).status_code == 201
    assert not second.done()
    await held[1].delete()
    await second


async def test_a_caller_that_leaves_the_queue_leaves_no_demand_and_gets_no_sandbox(small):
    held = await AsyncSandbox.create_batch(2, client=small.client)
    gone, staying = await enqueue(small), await enqueue(small, memory_mib=256)

    gone.cancel()
    await until_queued(small, 1)

    assert (await unmet_demand.measure(small.database)).total_mib == 256
    await held[0].delete()
    assert set(small.workers["host-1"].vms) | {(await staying).id} == {
        held[1].id,
        staying.result().id,
    }
    await small.advance(301)
    await small.reconcile()
    assert await small.database.value("SELECT count(*) FROM waiting_creates") == 0


async def test_a_caller_that_leaves_during_the_start_leaves_no_sandbox(small):
    worker = small.workers["host-1"]

    async def has_had(call, times):
        return worker.count(call) == times

    with worker.blocking("start"):
        creating = asyncio.create_task(AsyncSandbox.create_batch(2, client=small.client, wait=60))
        await until(lambda: has_had("start", 2))
        creating.cancel()
        await asyncio.sleep(0.2)
    await until(lambda: has_had("remove", 2))
    await small.settle()

    assert (worker.vms, [info async for info in small.client.list_sandboxes()]) == ({}, [])


async def test_a_wait_that_runs_out_names_what_was_lacking(small):
    tenant = await small.new_tenant("acme", max_sandboxes=2)
    await AsyncSandbox.create_batch(2, client=tenant)
    patient, started = AsyncClient(small.url, small.api_key), time.monotonic()

    with pytest.raises(RateLimitError, match="quota, after waiting"):
        await small.create(tenant, wait=0.3)
    with pytest.raises(UnavailableError, match="still full after waiting"):
        await small.create(patient, wait=0.3)

    assert time.monotonic() - started > 0.5
    assert (await unmet_demand.measure(small.database)).total_mib == 0


async def test_what_can_never_fit_fails_at_once(small):
    tenant = await small.new_tenant("acme", max_sandboxes=1)

    with pytest.raises(RateLimitError, match="can never fit"):
        await AsyncSandbox.create_batch(2, client=tenant, wait=math.inf)
    with pytest.raises(InvalidRequestError, match="waiting will not help"):
        await small.create(memory_mib=2048, wait=math.inf)


async def test_a_key_that_is_revoked_while_it_waits_gets_nothing(small):
    held = await AsyncSandbox.create_batch(2, client=small.client)
    key = await small.client.create_key("leaked")
    waiting = await enqueue(small, AsyncClient(small.url, key.key))

    await small.client.revoke_key(key.id)
    await held[0].delete()

    with pytest.raises(AuthenticationError):
        await waiting
