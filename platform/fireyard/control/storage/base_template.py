"""Storing the `base` template that a release ships, and making it the default."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import zstandard

from fireyard.control.storage.bucket import Bucket
from fireyard.control.storage.saves import Saves
from fireyard.model.templates import DISK_FILE, BuiltTemplate
from fireyard.objects import ObjectStore
from fireyard.packs.changes import Read, compare
from fireyard.packs.saving import ChangedFile, Save
from fireyard.store.database import Database
from fireyard.store.installation import install_defaults, install_operator
from fireyard.store.storage import stored_objects


async def install_base_template(
    database: Database, objects: ObjectStore, template: BuiltTemplate
) -> None:
    """Store the template's disk unless it is intact, and then tag the template. Safe to repeat."""
    disk_id, bucket = template.release.disk_sha256, Bucket(objects)
    saves = Saves(database, bucket)
    operator_id = await install_operator(database)
    (stored,) = await stored_objects.add(database, "disk", operator_id, [disk_id], is_free=True)
    if prefix := (await saves.begin(stored, None, is_thorough=True)).prefix:
        manifest = await bucket.call(lambda store: _upload(store, template.disk, disk_id, prefix))
        await saves.commit(stored.model_copy(update={"prefix": prefix}), manifest)
    await install_defaults(database, template.release)


def _upload(objects: ObjectStore, packed: Path, disk_id: str, prefix: str) -> str:
    """Store a compressed disk in packs, with no scratch file. Return the manifest's key."""
    with packed.open("rb") as source:
        size = sum(map(len, zstandard.ZstdDecompressor().read_to_iter(source)))
    with _reading_forwards(packed) as read:
        pages = compare(read, None, [(0, size)])
    with _reading_forwards(packed) as read:
        files = {DISK_FILE: ChangedFile(size, read, pages)}
        save = Save(disk_id, files, None, prefix=prefix, is_shared=True)
        for key, content in map(save.build, save.new_packs):
            objects.put(key, io.BytesIO(content))
    key, content = save.finish()
    objects.put(key, io.BytesIO(content))
    return key


@contextmanager
def _reading_forwards(packed: Path) -> Iterator[Read]:
    with packed.open("rb") as source, zstandard.ZstdDecompressor().stream_reader(source) as disk:

        def read(offset: int, length: int) -> bytes:
            disk.seek(offset)
            return disk.read(length)

        yield read
