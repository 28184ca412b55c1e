"""Removing the objects that nothing needs, and that no backup of the database can refer to.

An object that cannot be removed is logged, skipped, and tried again in a later pass.
"""

import asyncio
import logging
from contextlib import suppress

from fireyard.control.wiring import Services
from fireyard.model.snapshots import base_object, snapshot_object
from fireyard.objects import ObjectStore
from fireyard.store.images import build_cache, builds
from fireyard.store.storage import snapshots, stored_objects, uploads

log = logging.getLogger(__name__)

# After this many failures the object store is probably down, and the pass ends.
_FAILURES_PER_PASS = 10


class _Sweep:
    """One pass of removals, which remembers the keys that failed."""

    def __init__(self, objects: ObjectStore) -> None:
        self._objects = objects
        self.failed: set[str] = set()

    async def delete(self, key: str) -> None:
        """Remove the object, or raise `OSError`."""
        try:
            await asyncio.to_thread(self._objects.delete, key)
        except OSError as error:
            log.warning("cannot remove the unused object %s: %s", key, error)
            self.failed.add(key)
            raise

    def should_try(self, key: str) -> bool:
        return key not in self.failed and len(self.failed) < _FAILURES_PER_PASS


async def remove_unused_snapshots(services: Services) -> None:
    """Remove discarded snapshots, and the boot snapshots that no snapshot needs."""
    database, retention = services.database, services.settings.object_retention_seconds
    sweep = _Sweep(services.objects)
    for snapshot_id in await snapshots.list_removable(database, retention):
        if sweep.should_try(key := snapshot_object(snapshot_id)):
            with suppress(OSError):
                await sweep.delete(key)
                await snapshots.forget(database, snapshot_id)
    for object_id in await snapshots.discard_unused_boot_snapshots(database, retention):
        if sweep.should_try(key := base_object(object_id)):
            with suppress(OSError):
                await sweep.delete(key)
                await snapshots.forget_boot_snapshot(database, object_id)


async def remove_unused_objects(services: Services) -> None:
    """Remove template disks, volume versions and uploads that nothing refers to."""
    database, settings = services.database, services.settings
    await builds.purge(database, settings.build_retention_seconds)
    await build_cache.purge(database, settings.build_cache_seconds)
    await uploads.purge(database, settings.build_cache_seconds)
    sweep = _Sweep(services.objects)
    while True:
        await stored_objects.note_disuse(database)
        unused = await stored_objects.list_removable(database, settings.object_retention_seconds)
        if not any(sweep.should_try(stored.key) for stored in unused):
            return
        for stored in unused:
            if sweep.should_try(stored.key):
                with suppress(OSError):
                    async with database.transaction() as transaction:
                        if await stored_objects.forget_if_unused(transaction, stored.id):
                            await sweep.delete(stored.key)
