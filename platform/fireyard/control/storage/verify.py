"""`fireyard storage verify`: checking one page of the objects that the database refers to."""

from fireyard.control.storage.bucket import Bucket
from fireyard.control.storage.damage import check_packs
from fireyard.model.storage import Damage, StorageCheck, own_key
from fireyard.objects import ObjectStore
from fireyard.packs import format1
from fireyard.packs.errors import DamagedError
from fireyard.serving.concurrency import for_each
from fireyard.store.database import Database
from fireyard.store.storage import dependants, packs
from fireyard.store.storage.dependants import WholeObject

# A cursor is the last pack's key, or this and the last whole object's id.
_WHOLE = "whole/"
_PACKS_TO_READ, _PACKS_TO_LIST = 128, 2000
_WHOLE_TO_READ, _WHOLE_TO_LIST = 1, 100


async def verify_page(
    database: Database, bucket: Bucket, after: str, is_quick: bool
) -> StorageCheck:
    """Check the objects that follow the cursor: first the packs, and then the whole objects."""
    if after.startswith(_WHOLE):
        return await _verify_whole(database, bucket, after.removeprefix(_WHOLE), is_quick)
    limit = _PACKS_TO_LIST if is_quick else _PACKS_TO_READ
    rows = await packs.list_used(database, after, limit)
    damage = [
        await dependants.describe_damage(database, pack.key, problem, pack.id, None)
        for pack, problem in await check_packs(database, bucket, rows, reads_all=not is_quick)
    ]
    return StorageCheck(
        objects=len(rows),
        bytes=sum(pack.bytes for pack in rows),
        damage=damage,
        next=rows[-1].key if len(rows) == limit else _WHOLE,
    )


async def _verify_whole(
    database: Database, bucket: Bucket, after: str, is_quick: bool
) -> StorageCheck:
    limit = _WHOLE_TO_LIST if is_quick else _WHOLE_TO_READ
    rows = await dependants.list_whole_objects(database, after, limit)

    async def check(whole: WholeObject) -> None:
        try:
            sizes.append(await bucket.call(lambda store: _check_whole(store, whole, is_quick)))
        except DamagedError as error:
            found = dependants.describe_damage(database, error.key, error.cause, None, whole.id)
            damage.append(await found)

    sizes: list[int] = []
    damage: list[Damage] = []
    await for_each(rows, check, at_once=8)
    following = _WHOLE + rows[-1].id if len(rows) == limit else None
    return StorageCheck(objects=len(rows), bytes=sum(sizes), damage=damage, next=following)


def _check_whole(objects: ObjectStore, whole: WholeObject, is_quick: bool) -> int:
    """Return the object's size, or raise `DamagedError`. An upload has no checksum of its own."""
    key = own_key(whole.kind, whole.id)
    if (found := objects.version_of(key)) is None:
        raise DamagedError(key, "it is missing")
    if found.size < (whole.bytes or 0):
        raise DamagedError(key, "it is truncated")
    if not is_quick and whole.kind != "upload":
        with objects.open(key) as content:
            if whole.kind == "disk":
                format1.verify_disk(key, content, whole.id)
            else:
                format1.verify_archive(key, content)
    return found.size
