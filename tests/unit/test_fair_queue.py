"""The queue that shares slots between tenants."""

import asyncio
import random
from collections import Counter

import pytest

from fireyard.serving.fair_queue import FairQueue


class FullError(Exception):
    pass


class Requests:
    """Requests named like "a1", where the letter is the tenant. Each holds a slot until ended."""

    def __init__(self, slots, waiting_per_tenant=8, slots_per_tenant=None):
        self.queue = FairQueue(
            slots,
            waiting_per_tenant=waiting_per_tenant,
            when_full=FullError,
            slots_per_tenant=slots_per_tenant,
        )
        self.tasks = {}
        self.running = []

    async def _hold(self, name):
        async with self.queue.slot(name[0]):
            self.running.append(name)
            try:
                await asyncio.Event().wait()
            finally:
                self.running.remove(name)

    async def send(self, *names):
        self.tasks |= {name: asyncio.create_task(self._hold(name)) for name in names}
        await settle()

    async def end(self, *names):
        for name in names:
            self.tasks.pop(name).cancel()
        await settle()


async def settle():
    for _ in range(8):
        await asyncio.sleep(0)


async def test_tenants_take_turns_however_many_requests_each_has_queued():
    requests = Requests(slots=1)
    await requests.send("a1", "a2", "a3", "a4", "b1", "b2", "c1")
    served = []
    while requests.running:
        served += requests.running
        await requests.end(*requests.running)
    assert served == ["a1", "b1", "c1", "a2", "b2", "a3", "a4"]


async def test_a_free_slot_goes_to_the_tenant_that_holds_fewest():
    requests = Requests(slots=3)
    await requests.send("a1", "a2", "b1", "a3", "b2")
    await requests.end("b1")
    assert requests.running == ["a1", "a2", "b2"]


async def test_a_tenant_at_its_own_limit_leaves_slots_for_others():
    requests = Requests(slots=3, slots_per_tenant=2)
    await requests.send("a1", "a2", "a3", "b1")
    assert requests.running == ["a1", "a2", "b1"]


@pytest.mark.parametrize("waiting", [0, 2])
async def test_only_the_tenant_whose_queue_is_full_is_refused(waiting):
    requests = Requests(slots=2, slots_per_tenant=1, waiting_per_tenant=waiting)
    await requests.send(*(f"a{number}" for number in range(waiting + 1)), "a-extra", "b1")
    assert isinstance(requests.tasks.pop("a-extra").exception(), FullError)
    assert not any(task.done() for task in requests.tasks.values())
    assert requests.running == ["a0", "b1"]


async def test_a_request_cancelled_just_as_it_is_granted_passes_the_slot_on():
    requests = Requests(slots=1)
    await requests.send("a1", "b1", "c1")
    await requests.end("a1", "b1")
    assert requests.running == ["c1"]


async def test_slots_are_never_exceeded_lost_or_left_idle():
    choices = random.Random(1)
    requests = Requests(slots=4, slots_per_tenant=2, waiting_per_tenant=1000)
    for step in range(500):
        if len(requests.tasks) > 2 and choices.random() < 0.35:
            await requests.end(*choices.sample(sorted(requests.tasks), 2))
        else:
            await requests.send(f"{choices.choice('abc')}{step}")
        asked = Counter(name[0] for name in requests.tasks)
        assert len(requests.running) == min(4, sum(min(2, count) for count in asked.values()))
        assert max(Counter(name[0] for name in requests.running).values()) <= 2
