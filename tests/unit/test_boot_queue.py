"""Which cold boots a host runs, and when."""

import asyncio

import pytest

from fireyard import UnavailableError
from fireyard.worker.boot.queue import BOOT_SLOTS, WAITING_BOOTS_PER_TENANT, BootQueue


class Boots:
    """Boots that run until the test finishes them."""

    def __init__(self):
        self.queue = BootQueue("host", list(range(BOOT_SLOTS)))
        self.running = {}
        self.finished = set()

    async def ask(self, tenant, key, runs_tenant_code=False):
        async def boot(uid):
            if key in self.finished:
                return
            assert uid not in [other for other, _ in self.running.values()]
            self.running[key] = uid, asyncio.Event()
            try:
                await self.running[key][1].wait()
                self.finished.add(key)
            finally:
                del self.running[key]

        task = asyncio.create_task(self.queue.share(key, tenant, runs_tenant_code, boot))
        await settle()
        return task

    async def finish(self, key):
        self.running[key][1].set()
        await settle()


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


@pytest.mark.parametrize("runs_tenant_code", [False, True])
async def test_one_tenants_boots_hold_up_no_other_tenant(runs_tenant_code):
    boots = Boots()
    for number in range(WAITING_BOOTS_PER_TENANT + 1):
        await boots.ask("a", number, runs_tenant_code)
    refused = await boots.ask("a", "extra", runs_tenant_code)

    await boots.ask("b", 5, runs_tenant_code)  # The first tenant has this one in its queue too.

    assert isinstance(refused.exception(), UnavailableError)
    assert set(boots.running) == {0, 5}


async def test_many_tenants_start_commands_hold_up_no_plain_boot():
    boots = Boots()
    for tenant in range(2 * BOOT_SLOTS):
        await boots.ask(str(tenant), tenant, runs_tenant_code=True)

    await boots.ask("quiet", "plain")

    assert "plain" in boots.running


async def test_a_boot_lasts_only_while_somebody_waits_for_it():
    boots = Boots()
    first, second, queued = [await boots.ask("a", key) for key in ("shared", "shared", "queued")]

    for waiter, still_running in [(queued, {"shared"}), (first, {"shared"}), (second, set())]:
        waiter.cancel()
        await settle()
        assert set(boots.running) == still_running


async def test_a_boot_that_one_tenant_gives_up_is_made_for_another_that_wants_it():
    boots = Boots()
    leaving, staying = await boots.ask("a", "shared"), await boots.ask("b", "shared")

    leaving.cancel()
    await settle()
    await boots.finish("shared")

    assert (staying.result(), boots.finished) == (None, {"shared"})
