"""Removing the objects that nothing needs, and that no backup of the database can refer to."""

import asyncio
import logging

from fireyard.control.services import Services
from fireyard.model.snapshots import base_object, snapshot_object
from fireyard.store import build_cache, builds, snapshots, stored_objects, uploads

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 60


async def remove_unused_objects(services: Services) -> None:
    """An object store that is down must not hold up the other controllers."""
    services.background.start_once("remove objects", _remove(services))
    services.background.start_once("remove stored objects", _remove_stored(services))


async def _remove(services: Services) -> None:
    database, retention = services.database, services.settings.object_retention_seconds
    try:
        for snapshot_id in await snapshots.list_removable(database, retention):
            await asyncio.to_thread(services.objects.delete, snapshot_object(snapshot_id))
            await snapshots.forget(database, snapshot_id)
        for object_id in await snapshots.discard_unused_bases(database, retention):
            await asyncio.to_thread(services.objects.delete, base_object(object_id))
            await snapshots.forget_base(database, object_id)
    except OSError as error:
        log.warning("cannot remove an unused object: %s", error)


async def _remove_stored(services: Services) -> None:
    database, settings = services.database, services.settings
    await builds.purge(database, settings.build_retention_seconds)
    await build_cache.purge(database, settings.build_cache_seconds)
    await uploads.purge(database, settings.build_cache_seconds)
    await stored_objects.note_disuse(database)
    try:
        while unused := await stored_objects.list_removable(
            database, settings.object_retention_seconds
        ):
            for stored in unused:
                async with database.transaction() as together:
                    if await stored_objects.forget_if_unused(together, stored.id):
                        await asyncio.to_thread(services.objects.delete, stored.key)
            await stored_objects.note_disuse(database)
    except OSError as error:
        log.warning("cannot remove an unused object: %s", error)
    await asyncio.sleep(min(_SWEEP_SECONDS, settings.object_retention_seconds))
