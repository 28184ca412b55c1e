"""`fireyard backup create`: copy one moment of the database, and the objects in use at that moment.

The platform is never paused. Objects never change, and compaction only writes new objects. But the
garbage collector may delete an object before it is copied, and a rotation may change the master
key. The backup then starts again from a later moment, and keeps the objects that it has copied.
"""

import asyncio
import io
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

from fireyard.local.backup.dumps import write_dump
from fireyard.local.backup.folder import commit, writing
from fireyard.local.backup.index import DUMP_FILE, OBJECTS_FOLDER, STATE_FOLDER, Content, Index
from fireyard.local.backup.objects import NeededObject, ObjectCopier, list_needed_objects
from fireyard.model.fields import Model
from fireyard.model.ids import new_id
from fireyard.model.plurals import counted
from fireyard.objects import ObjectStore
from fireyard.objects.folder import write_object
from fireyard.store.database import Database, open_database
from fireyard.store.schema import SCHEMA_VERSION
from fireyard.store.storage import backups
from fireyard.store.storage.backups import DatabaseView
from fireyard.system.files import remove_tree
from fireyard.system.programs import HostError

_ATTEMPTS = 5


@dataclass(frozen=True)
class Source:
    """The platform that is backed up."""

    database_url: str
    objects: ObjectStore
    read_files: Callable[[], dict[str, bytes]]
    """Returns the master key and the platform's other small files, by path in the data folder."""


class Created(Model):
    """The result of `create`. The backup has each running sandbox as of its last save."""

    folder: Path
    created_at: datetime
    bytes: int
    objects: int
    copied_objects: int
    copied_bytes: int
    running_sandboxes: int
    unsaved_sandboxes: int


@dataclass(frozen=True)
class _Dumped:
    view: DatabaseView
    platform_id: str
    schema_version: int
    postgres_version: int
    needed: list[NeededObject]


def create_backup(source: Source, folder: Path) -> Created:
    """Replace the folder's backup. After any failure, the previous backup is still complete."""
    with writing(folder) as previous:
        known = previous.objects if previous else {}
        copier = ObjectCopier(source.objects, folder / OBJECTS_FOLDER, known)
        backup_id = new_id()
        state = folder / STATE_FOLDER / backup_id
        state.mkdir(parents=True)
        try:
            dumped, files = _copy_one_moment(source, state, copier, previous)
            for name, content in files.items():
                write_object(state / name, io.BytesIO(content))
        except BaseException:
            remove_tree(state)
            raise
        index = Index(
            id=backup_id,
            created_at=dumped.view.at,
            platform_id=dumped.platform_id,
            fireyard_version=version("fireyard"),
            schema_version=dumped.schema_version,
            postgres_version=dumped.postgres_version,
            dump=Content.of(state / DUMP_FILE),
            platform_files={name: Content.of(state / name) for name in files},
            objects={needed.key: copier.intact[needed.key] for needed in dumped.needed},
        )
        commit(folder, index)
    return Created(
        folder=folder,
        created_at=index.created_at,
        bytes=index.count_bytes(),
        objects=len(index.objects),
        copied_objects=len(copier.copied),
        copied_bytes=sum(copier.intact[key].bytes for key in copier.copied),
        running_sandboxes=dumped.view.running_sandboxes,
        unsaved_sandboxes=dumped.view.unsaved_sandboxes,
    )


def _copy_one_moment(
    source: Source, state: Path, copier: ObjectCopier, previous: Index | None
) -> tuple[_Dumped, dict[str, bytes]]:
    """Dump the database and copy its objects, until the dump, the objects and the files agree."""
    failed_before: dict[str, str] = {}
    for _ in range(_ATTEMPTS):
        files = source.read_files()
        dumped = asyncio.run(_dump(source.database_url, state / DUMP_FILE, previous))
        are_files_unchanged = source.read_files() == files
        failed = copier.copy(dumped.needed)
        # The collector deletes only objects that no later moment needs, so these are damaged.
        if damaged := sorted(failed.keys() & failed_before.keys()):
            raise HostError(
                f"No backup was made, because of damage to {counted(len(damaged), 'object')}. "
                f"For example, {damaged[0]} {failed[damaged[0]]}. "
                "Run `fireyard storage verify`, and follow runbooks/damaged-objects.md."
            )
        if are_files_unchanged and not failed:
            return dumped, files
        failed_before = failed
    raise HostError(
        f"No backup was made, because the platform's objects or keys changed during each of "
        f"{_ATTEMPTS} attempts. Raise FIREYARD_OBJECT_RETENTION_SECONDS, then try again."
    )


async def _dump(url: str, path: Path, previous: Index | None) -> _Dumped:
    async with open_database(url) as database, database.transaction() as transaction:
        await backups.freeze_view(transaction)
        schema_version = await _require_known_schema(transaction)
        if (platform_id := await backups.read_platform_id(transaction)) is None:
            raise _no_platform()
        if previous and previous.platform_id != platform_id:
            raise HostError(
                "The folder holds the backup of a different platform, so it was not changed. "
                "Give a new folder. If this platform has lost its data, run "
                "`fireyard backup restore` instead."
            )
        view = await backups.export_view(transaction)
        needed = await list_needed_objects(transaction)
        postgres_version = write_dump(url, view.snapshot, view.server_version, path)
    return _Dumped(view, platform_id, schema_version, postgres_version, needed)


async def _require_known_schema(database: Database) -> int:
    found = await backups.read_schema_version(database)
    if found is None:
        raise _no_platform()
    if found > SCHEMA_VERSION:
        raise HostError("A newer Fireyard has used this database. Back it up with that release.")
    if found < backups.OLDEST_SCHEMA:
        raise HostError(
            "This database is from a release without `fireyard backup`. To back up the platform "
            "before an upgrade, run `fireyard down` and copy the data folder with `cp -a`."
        )
    return found


def _no_platform() -> HostError:
    return HostError(
        "No backup was made, because the database holds no platform. "
        "If its data was lost, run `fireyard backup restore`."
    )
