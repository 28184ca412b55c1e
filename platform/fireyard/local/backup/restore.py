"""`fireyard backup restore`: build a platform from a backup, and then swap it into the data folder.

The restored platform always uses the built-in database and the folder of objects. A restore never
writes to an external database or a bucket, because another platform may still be using them.
"""

import asyncio
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from pathlib import Path

from fireyard.images.cache import Progress
from fireyard.local import programs
from fireyard.local.backup.dumps import load_dump
from fireyard.local.backup.folder import private_files, reading, sync_parents
from fireyard.local.backup.index import Index
from fireyard.local.backup.restored_database import Adjustments, adjust_database
from fireyard.local.backup.revocations import (
    Revocations,
    list_revocations,
    read_revocations,
    write_revocations,
)
from fireyard.local.backup.source import running_postgres, stop_postgres
from fireyard.local.backup.swap import DATA_DISK, STAGING_FOLDER, list_replaced, swap
from fireyard.local.layout import DataDir
from fireyard.local.postgres import Postgres, installed_versions
from fireyard.local.saved_settings import read_saved_settings, save_settings
from fireyard.model import limits
from fireyard.model.local_hosts import MAX_WORKERS
from fireyard.objects.folder import write_object
from fireyard.store.database import open_database
from fireyard.store.schema import SCHEMA_VERSION
from fireyard.store.storage import backups
from fireyard.system.cgroups import Cgroup
from fireyard.system.files import locked, remove_tree
from fireyard.system.programs import HostError

_EXTERNAL_SETTINGS = ("FIREYARD_DATABASE_URL", "FIREYARD_OBJECT_STORE")


class Restored(Adjustments):
    """The result of `restore`."""

    data_dir: Path
    created_at: datetime
    """When the backup was made."""
    replaced: Path | None
    """The folder that now holds the platform that was replaced."""
    why_revocations_are_unknown: str | None
    """Set if the revocations since the backup could not be read from the replaced platform."""
    removed_settings: list[str]


def restore_backup(
    folder: Path,
    data: DataDir,
    keeps_data_disk: bool,
    confirm: Callable[[datetime], None],
    progress: Progress,
) -> Restored:
    """Restore the backup. `confirm` gets the backup's time, and raises to keep the old platform."""
    kept = DATA_DISK if keeps_data_disk else ()
    with reading(folder) as index:
        _require_software_for(index)
        _require_down(data)
        if keeps_data_disk and not data.volume.exists():
            raise HostError(f"{data.root} has no data disk. Leave out --keep-data-disk.")
        list_replaced(data.root, kept)  # Before anything is written in an unsuitable folder.
        data.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with private_files(), locked(data.lock):
            _require_down(data)
            if replaced := list_replaced(data.root, kept):
                confirm(index.created_at)
            with _staging(data) as staged:
                with progress("Copying and checking the backup"):
                    _copy_files(folder, index, staged)
                removed_settings = _detach_from_external_storage(staged)
                with progress("Loading the database"):
                    revocations, why_unknown = _learn_revocations(data, index)
                    with running_postgres(staged) as url:
                        load_dump(url, index.postgres_version, folder / index.dump_path)
                        adjustments = asyncio.run(_adjust(url, revocations, keeps_data_disk))
                write_revocations(data.root, revocations)
                stop_postgres(data)  # A mount that a crash left would lead to the old database.
                data.root.chmod(0o700)
                aside = swap(data.root, replaced)
    return Restored(
        **adjustments.model_dump(),
        data_dir=data.root,
        created_at=index.created_at,
        replaced=aside,
        why_revocations_are_unknown=why_unknown,
        removed_settings=removed_settings,
    )


def _require_software_for(index: Index) -> None:
    if index.schema_version > SCHEMA_VERSION:
        raise HostError(
            f"A newer Fireyard ({index.fireyard_version}, schema {index.schema_version}) made "
            "this backup. Install that release, then run the command again."
        )
    if max(installed_versions(), default=0) < index.postgres_version:
        raise HostError(
            f"This backup needs PostgreSQL {index.postgres_version} or later. "
            f"Run `apt-get install postgresql-{index.postgres_version}`."
        )


def _require_down(data: DataDir) -> None:
    services = [programs.watchdog(data), Postgres(data).stoppable()]
    services += programs.all_possible_servers(data)
    has_vms = any(Cgroup(data.cgroup_parent(n)).children() for n in range(1, MAX_WORKERS + 1))
    if has_vms or any(service.is_running() for service in services):
        raise HostError(
            f"The platform in {data.root} is running, so nothing was changed. "
            "Run `fireyard down` first."
        )


@contextmanager
def _staging(data: DataDir) -> Iterator[DataDir]:
    """Yield an empty data folder inside the real data folder, and remove it afterwards."""
    staged = DataDir(data.root / STAGING_FOLDER)
    stop_postgres(staged)  # A restore that was killed may have left its server running.
    remove_tree(staged.root)
    staged.root.mkdir()
    try:
        yield staged
    finally:
        remove_tree(staged.root)


def _copy_files(folder: Path, index: Index, staged: DataDir) -> None:
    """Copy the backup's files, and check the copies. The dump is checked where it is."""
    needed, free = index.count_bytes(), shutil.disk_usage(staged.root).free
    if needed > free:
        raise HostError(
            f"The restore needs at least {needed // limits.MIB:,} MiB, and {staged.root.parent} "
            f"has {free // limits.MIB:,} MiB free. Free some space, or choose another --data-dir."
        )
    _require_intact(folder / index.dump_path, index.dump.find_problem(folder / index.dump_path))
    copies = index.list_copies()
    for path, (name, content) in copies.items():
        if (folder / path).is_file():
            with (folder / path).open("rb") as original:
                write_object(staged.root / name, original)
        _require_intact(folder / path, content.find_problem(staged.root / name))
    sync_parents(staged.root, {staged.root / name for name, _ in copies.values()})


def _require_intact(path: Path, problem: str | None) -> None:
    if problem:
        raise HostError(
            f"Nothing was restored, because {path} {problem}. "
            "Run `fireyard backup verify` to list the damage, and use another backup."
        )


def _detach_from_external_storage(staged: DataDir) -> list[str]:
    """Remove the settings that name an external database or a bucket, and return their names."""
    settings = read_saved_settings(staged)
    removed = [name for name in _EXTERNAL_SETTINGS if settings.pop(name, None)]
    if removed:
        save_settings(staged, settings)
    if config := staged.read_config():
        staged.write_config(config.model_copy(update={"database_url": None, "bucket": None}))
    return removed


def _learn_revocations(data: DataDir, index: Index) -> tuple[Revocations, str | None]:
    """Return the known revocations, and the reason if the current database could not be read."""
    recorded = read_revocations(data.root)
    try:
        config = data.read_config()
        external = config.database_url if config else None
        if not (external or Postgres(data).exists()):
            return recorded, f"{data.root} had no database."
        with nullcontext(external) if external else running_postgres(data) as url:
            platform_id, current = asyncio.run(_read_database(url))
    except Exception as error:  # noqa: BLE001 - A damaged database may fail in any way.
        cause = str(error.__cause__ or error).partition("\n")[0]
        return recorded, f"The replaced database could not be read: {cause.rstrip('.')}."
    is_same = platform_id == index.platform_id
    return recorded.including(current), None if is_same else "The backup is of another platform."


async def _read_database(url: str) -> tuple[str | None, Revocations]:
    async with open_database(url) as database:
        return await backups.read_platform_id(database), await list_revocations(database)


async def _adjust(url: str, revocations: Revocations, keeps_data_disk: bool) -> Adjustments:
    async with open_database(url) as database:
        return await adjust_database(database, revocations, keeps_data_disk)
