"""Copying a platform's objects into a backup. An intact copy is never made again."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from fireyard.local.backup.index import Content
from fireyard.model.storage import own_key, sha256_in
from fireyard.objects import ObjectStore
from fireyard.objects.folder import write_object
from fireyard.store.database import Database
from fireyard.store.storage import backups, dependants

_PAGE = 10_000


class NeededObject(NamedTuple):
    """An object that is in use, with what the database knows about its content."""

    key: str
    least_bytes: int
    sha256: str | None
    """None for a whole object: an upload, or something that release 0.1.0 stored."""


async def list_needed_objects(database: Database) -> list[NeededObject]:
    """Return the objects in use. Objects that are kept only for their retention are left out."""
    whole = await backups.list_needed_whole_objects(database)
    after = ""
    while page := await dependants.list_whole_objects(database, after, _PAGE):
        whole += page
        after = page[-1].id
    packs = await backups.list_needed_packs(database)
    return [
        *(NeededObject(pack.key, pack.bytes, sha256_in(pack.key)) for pack in packs),
        *{NeededObject(own_key(row.kind, row.id), row.bytes or 0, None) for row in whole},
    ]


class ObjectCopier:
    """Fills a backup's folder of objects. `known` lists the objects of the previous backup."""

    def __init__(self, source: ObjectStore, folder: Path, known: Mapping[str, Content]) -> None:
        self.intact: dict[str, Content] = {}
        """The objects whose copies have been checked."""
        self.copied: list[str] = []
        self._source = source
        self._folder = folder
        self._known = known

    def copy(self, needed: Iterable[NeededObject]) -> dict[str, str]:
        """Copy the objects that the folder lacks. Return each failed object's problem, by key."""
        return {
            item.key: problem
            for item in needed
            if item.key not in self.intact and (problem := self._copy_one(item))
        }

    def _copy_one(self, item: NeededObject) -> str | None:
        path = self._folder / item.key
        expected = self._known.get(item.key)
        if item.sha256:  # This also recognises the packs that an interrupted backup copied.
            expected = Content(bytes=item.least_bytes, sha256=item.sha256)
        if expected and not expected.find_problem(path):
            self.intact[item.key] = expected
            return None
        try:
            content = self._source.open(item.key)
        except FileNotFoundError:
            return "is missing"
        with content:
            write_object(path, content)
        copy = Content.of(path)
        if copy.bytes < item.least_bytes:
            return "is truncated"
        if item.sha256 not in (None, copy.sha256):
            return "has the wrong checksum"
        self.intact[item.key] = copy
        self.copied.append(item.key)
        return None
