"""vCPUs as a scheduled resource, and spreading starts across hosts."""

import asyncio
from collections import Counter

import pytest

from fireyard import InvalidRequestError, UnavailableError
from fireyard.store.fleet import unmet_demand
from harness.waiting import PATIENCE_SECONDS


async def test_a_host_takes_no_more_than_its_vcpus(start_control):
    control = await start_control()
    await control.add_worker(vcpus=8)
    first, _ = await control.create(vcpus=4), await control.create(vcpus=4)

    with pytest.raises(UnavailableError, match="No host has 2 vCPUs"):
        await control.create(vcpus=2)
    with pytest.raises(InvalidRequestError, match="the largest host has 8 vCPUs"):
        await control.create(vcpus=9)

    # The host is full, and the create that failed needs a quarter of such a host.
    (host,) = await control.services.scheduler.list_hosts()
    assert (host.used_memory_mib, host.demand_mib) == (1024, 8192)
    assert (await unmet_demand.measure(control.database)).total_mib == 8192 // 4
    await first.suspend()
    await control.create(vcpus=4)
    with pytest.raises(UnavailableError, match="vCPU"):
        await first.resume()


async def test_a_pool_moves_off_a_host_that_has_no_vcpu_left(start_control):
    control = await start_control()
    for _ in range(2):
        await control.add_worker(vcpus=4)
    await control.client.pools.set("warm", min_size=1, max_size=1)
    await control.reconcile()
    full = (await control.create(vcpus=4)).info.host

    await control.reconcile()

    claimed = (await control.create()).info
    assert (claimed.source, claimed.host != full) == ("pool", True)


async def test_concurrent_starts_are_spread_and_later_starts_pack_again(control):
    first, second = control.workers.values()
    with first.blocking("start"), second.blocking("start"):
        burst = asyncio.gather(*(control.create(memory_mib=256) for _ in range(18)))
        async with asyncio.timeout(PATIENCE_SECONDS):
            while first.count("start") + second.count("start") < 18:
                await asyncio.sleep(0.01)

    hosts = Counter(box.info.host for box in await burst)
    assert min(hosts.values()) >= 8
    assert len(hosts) == 2
    assert len({(await control.create(memory_mib=256)).info.host for _ in range(9)}) == 1
