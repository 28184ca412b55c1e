"""A seeded walk of writes, saves, forks, deletes and collections, checked against plain copies."""

import random
from copy import deepcopy

from fireyard.control.controllers import background_saves, evacuation, storage
from fireyard.model.bundle import AGENT_DRIVE_FILE
from harness.file_worker import FILE_BYTES, content_of

DAY = 24 * 3600
_MOST_SANDBOXES = 5


async def walk(control, seed, steps):
    """Ends with everything deleted and collected."""
    walker = _Walker(control, random.Random(seed))
    await control.client.volumes.create("data", size_mib=64)
    for _ in range(steps):
        await walker.step()
    for checkpoint_id in list(walker.checkpoints):
        await walker.restore_checkpoint(checkpoint_id)
    assert (await control.client.verify_storage()).damage == []
    assert await charged_bytes(control) == await bytes_of_charged_packs(control)

    for box in walker.boxes:
        await box.delete()
    for checkpoint_id in walker.checkpoints:
        await control.client.delete_checkpoint(checkpoint_id)
    await control.client.volumes.delete("data")
    await collect_everything(control)


async def collect_everything(control):
    for _ in range(3):
        await storage.collect_garbage(control.services)
        await control.advance(DAY + 1)


async def charged_bytes(control):
    return await control.database.value("SELECT sum(used_stored_bytes) FROM organisations")


async def bytes_of_charged_packs(control):
    """Computed from scratch, with none of the counts that the triggers keep."""
    return await control.database.value(
        """SELECT coalesce(sum(bytes), 0) FROM packs WHERE id IN (
            SELECT unnest(packs) FROM stored_objects
            WHERE unused_since IS NULL AND NOT is_free AND organisation_id = payer_id
        )"""
    )


class _Walker:
    def __init__(self, control, generator):
        self.control, self.generator = control, generator
        self.boxes, self.checkpoints = {}, {}
        self.writer, self.volume = None, bytes(FILE_BYTES)

    async def step(self):
        await self.control.heartbeats()
        if self.writer is None:
            return await self.create_writer()
        box = self.generator.choice(list(self.boxes))
        actions = [self.checkpoint, self.checkpoint, self.suspend, self.move, self.delete]
        actions += [self.save_in_background, self.collect, self.evict, self.drop_checkpoint]
        if len(self.boxes) < _MOST_SANDBOXES:
            actions += [self.fork, self.fork]
        await self.write(box)
        await (action := self.generator.choice(actions))(box)
        for box, expected in self.boxes.items():
            found = await content_of(self.control, box)
            wrong = [name for name in expected if found[name] != expected[name]]
            assert not wrong, f"{wrong} of {box.id} differ after {action.__name__}"
        return None

    async def create_writer(self):
        volumes = [{"name": "data", "path": "/data"}]
        self.writer = await self.control.create(volumes=volumes, idle={"suspend_after": None})
        self.boxes[self.writer] = deepcopy(await content_of(self.control, self.writer))
        assert self.boxes[self.writer]["volume0"] == self.volume

    async def write(self, box):
        real, generator = await content_of(self.control, box), self.generator
        for name in generator.sample(
            sorted(set(real) - {AGENT_DRIVE_FILE}), generator.randrange(4)
        ):
            length = generator.choice([1, 5000, 70_000, 600_000])
            start = generator.randrange(FILE_BYTES - length)
            data = generator.choice([generator.randbytes, generator.randbytes, bytes])(length)
            for content in (real, self.boxes[box]):
                content[name][start : start + length] = data

    async def checkpoint(self, box):
        self.checkpoints[(await box.checkpoint()).id] = deepcopy(self.boxes[box])

    async def drop_checkpoint(self, _):
        if self.checkpoints:
            checkpoint_id = self.generator.choice(list(self.checkpoints))
            await self.restore_checkpoint(checkpoint_id)
            await self.control.client.delete_checkpoint(checkpoint_id)
            del self.checkpoints[checkpoint_id]

    async def restore_checkpoint(self, checkpoint_id):
        await self.control.heartbeats()
        if self.generator.random() < 0.5:
            await self.evict(None)
        copy = await self.control.create(checkpoint=checkpoint_id)
        assert await content_of(self.control, copy) == self.checkpoints[checkpoint_id]
        await copy.delete()

    async def suspend(self, box):
        await box.suspend()
        await self.generator.choice([self.collect, self.evict])(box)
        await box.resume()

    async def fork(self, box):
        for child in await box.fork(self.generator.choice([1, 2])):
            self.boxes[child] = deepcopy(self.boxes[box])

    async def move(self, box):
        control, host = self.control, box.info.host
        await control.client.fleet.drain(host)
        for _ in range(2):  # A pass moves four sandboxes.
            await control.heartbeats()
            await control.reconcile(evacuation.evacuate_hosts)
        assert control.workers[host].vms == {}
        await control.client.fleet.uncordon(host)

    async def delete(self, box):
        await box.delete()
        content = self.boxes.pop(box)
        if box is self.writer:
            self.writer, self.volume = None, content["volume0"]

    async def save_in_background(self, _):
        await self.control.advance(301)
        await self.control.reconcile(background_saves.save_changed_sandboxes)

    async def collect(self, _):
        await self.control.advance(self.generator.choice([1, DAY + 1]))
        await self.control.reconcile(storage.collect_garbage)

    async def evict(self, _):
        for worker in self.control.workers.values():
            worker.forget_cache()
