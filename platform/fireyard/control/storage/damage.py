"""Checking that packs are still in the object store as they were written."""

import hashlib
import random

from fireyard.control.storage.bucket import Bucket
from fireyard.model.storage import prefix_of, sha256_in
from fireyard.objects import ObjectStore
from fireyard.objects.versions import ObjectVersion
from fireyard.serving.concurrency import for_each
from fireyard.store.database import Database
from fireyard.store.storage import packs
from fireyard.store.storage.packs import PackRow

_AT_ONCE = 8
_SAMPLED_PREFIXES = 2


async def find_damaged(
    database: Database, bucket: Bucket, object_id: str, is_thorough: bool
) -> list[str]:
    """Return the keys of an object's damaged packs, checking either all of them or a sample."""
    rows = await packs.list_of(database, object_id)
    if not is_thorough:
        prefixes = list({prefix_of(pack.key) for pack in rows})
        sample = random.sample(prefixes, min(len(prefixes), _SAMPLED_PREFIXES))
        rows = [pack for pack in rows if pack.is_damaged or prefix_of(pack.key) in sample]
    return [pack.key for pack, _ in await check_packs(database, bucket, rows, reads_all=False)]


async def check_packs(
    database: Database, bucket: Bucket, rows: list[PackRow], reads_all: bool
) -> list[tuple[PackRow, str]]:
    """Return each damaged pack with its problem, and record the findings.

    One listing gives the sizes and tags of a save's packs. Unless `reads_all` is set, a pack is
    read only if its tag has changed since the pack was last known to be intact.
    """
    listed: dict[str, ObjectVersion] = {}
    damaged = []

    async def list_prefix(prefix: str) -> None:
        listed.update(await bucket.call(lambda objects: objects.list(prefix)))

    async def check(pack: PackRow) -> None:
        found = listed.get(pack.key)
        is_as_recorded = found == (pack.bytes, pack.tag) and not pack.is_damaged
        if is_as_recorded and not reads_all:
            return
        problem = await bucket.call(lambda objects: _find_problem(objects, pack, found))
        if problem or not is_as_recorded:
            tag = found.tag if found and not problem else None
            # The collector may have just removed a pack that nothing needs any more.
            if await packs.note_checked(database, pack, tag) and problem:
                damaged.append((pack, problem))

    await for_each({prefix_of(pack.key) for pack in rows}, list_prefix, _AT_ONCE)
    await for_each(rows, check, _AT_ONCE)
    return sorted(damaged, key=lambda found: found[0].key)


def _find_problem(objects: ObjectStore, pack: PackRow, found: ObjectVersion | None) -> str | None:
    if found is None:
        return "it is missing"
    if found.size < pack.bytes:
        return "it is truncated"
    try:
        with objects.open(pack.key) as content:
            sha256 = hashlib.file_digest(content, "sha256").hexdigest()
    except FileNotFoundError:
        return "it is missing"
    return None if sha256 == sha256_in(pack.key) else "its checksum is wrong"
