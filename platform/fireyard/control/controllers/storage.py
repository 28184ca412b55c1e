"""The garbage collector.

An object is marked when nothing refers to it, and its row is deleted after the retention period,
when no backup of the database can refer to it either. A pack is deleted once no row has it. Each
step is safe to interrupt. Whatever cannot be removed is logged, and tried again in a later pass.
"""

import logging

from fireyard.control.wiring import Services
from fireyard.model.errors import UnavailableError
from fireyard.model.storage import own_key
from fireyard.objects.versions import ObjectVersion
from fireyard.serving.concurrency import for_each
from fireyard.store.images import build_cache, builds
from fireyard.store.storage import grants, packs, snapshots, stored_objects, uploads
from fireyard.store.storage.packs import PackRow
from fireyard.store.storage.stored_objects import StoredObject

log = logging.getLogger(__name__)

_DELETES_AT_ONCE = 8


async def collect_garbage(services: Services) -> None:
    """Remove from the object store everything that neither the database nor a backup needs."""
    database, settings = services.database, services.settings
    await builds.purge(database, settings.build_retention_seconds)
    await build_cache.purge(database, settings.build_cache_seconds)
    await uploads.purge(database, settings.build_cache_seconds)
    await grants.purge(database)
    await snapshots.retire_discarded(database)
    await stored_objects.note_disuse(database)
    await stored_objects.charge_for_lasting_saves(database, settings.failed_retention_seconds)
    after, retention = "", settings.object_retention_seconds
    while removable := await stored_objects.list_removable(database, retention, after):
        for stored in removable:
            await _forget_object(services, stored)
        after = removable[-1].id
    unused = await packs.list_unused(database, after_id=0)
    while unused and await _delete_packs(services, unused):
        unused = await packs.list_unused(database, unused[-1].id)


async def _forget_object(services: Services, stored: StoredObject) -> None:
    """Delete an object's row, and leave whatever only that row knew about as unused packs."""
    leftovers: dict[str, ObjectVersion] = {}
    if prefix := stored.prefix:
        try:
            leftovers = await services.bucket.call(lambda objects: objects.list(prefix))
        except UnavailableError as error:
            log.warning("cannot list the unfinished save %s: %s", prefix, error.detail)
            return
    # Even something that has a manifest may also have been stored whole, for or by release 0.1.0.
    leftovers[own_key(stored.kind, stored.id)] = ObjectVersion(0, "")
    async with services.database.transaction() as transaction:
        retention = services.settings.object_retention_seconds
        if await stored_objects.forget(transaction, stored, retention):
            await packs.add(transaction, leftovers, payer_id=None)


async def _delete_packs(services: Services, unused: list[PackRow]) -> bool:
    """Delete a batch of packs. Return False if none could be, because the store is down."""
    deleted: list[int] = []

    async def delete(pack: PackRow) -> None:
        try:
            await services.bucket.call(lambda objects: objects.delete(pack.key))
        except UnavailableError as error:
            log.warning("cannot remove the unused object %s: %s", pack.key, error.detail)
        else:
            deleted.append(pack.id)

    await for_each(unused, delete, _DELETES_AT_ONCE)
    await packs.forget(services.database, deleted)
    return bool(deleted)
