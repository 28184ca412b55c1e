"""The folder that holds a backup: its lock, its permissions, and what may be deleted in it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fireyard.local.backup.index import (
    INDEX_FILE,
    OBJECTS_FOLDER,
    STATE_FOLDER,
    Index,
    read_index,
    write_index,
)
from fireyard.system.programs import HostError, run

# Until a folder has an index, this file shows that the folder's contents are Fireyard's.
_UNFINISHED_FILE = "unfinished-fireyard-backup"


def require_separate(folder: Path, data_dir: Path) -> None:
    """Raise HostError if either folder is inside the other."""
    if folder.is_relative_to(data_dir) or data_dir.is_relative_to(folder):
        raise HostError(
            f"The backup folder {folder} and the data folder {data_dir} overlap. "
            "Choose folders that are not inside each other."
        )


@contextmanager
def private_files() -> Iterator[None]:
    """Make every file and folder that the block creates accessible only to its owner."""
    previous = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(previous)


@contextmanager
def reading(folder: Path) -> Iterator[Index]:
    """Yield the folder's index, and keep `create` out of the folder for the block."""
    if not folder.is_dir():
        raise HostError(f"{folder} is not a folder. Give the folder that holds {INDEX_FILE}.")
    with _locked(folder, fcntl.LOCK_SH):
        yield read_index(folder)


@contextmanager
def writing(folder: Path) -> Iterator[Index | None]:
    """Prepare the folder for a new backup, and yield the index of its previous backup."""
    if folder.exists() and not folder.is_dir():
        raise HostError(f"{folder} is a file. Give a new or empty folder.")
    if not folder.parent.is_dir():
        raise HostError(f"{folder.parent} does not exist. Mount the disk, or create that folder.")
    with private_files():
        folder.mkdir(exist_ok=True)
        with _locked(folder, fcntl.LOCK_EX):
            previous = read_index(folder) if (folder / INDEX_FILE).exists() else None
            names = {path.name for path in folder.iterdir()} - {"lost+found"}
            if previous is None and names and _UNFINISHED_FILE not in names:
                raise HostError(
                    f"{folder} is not empty, and holds no backup. Give a new or empty folder."
                )
            _make_private(folder)
            if previous is None:
                (folder / _UNFINISHED_FILE).touch()
            yield previous


def commit(folder: Path, index: Index) -> None:
    """Make `index` the folder's backup, and then delete every file that the index does not list."""
    listed = {folder / path for path in index.list_files()}
    sync_parents(folder, listed)
    write_index(folder, index)
    run("sync", folder)
    (folder / _UNFINISHED_FILE).unlink(missing_ok=True)
    for top in (OBJECTS_FOLDER, STATE_FOLDER):
        for parent, _, names in os.walk(folder / top, topdown=False):
            for path in {Path(parent, name) for name in names} - listed:
                path.unlink()
            if not os.listdir(parent):
                os.rmdir(parent)


def sync_parents(root: Path, files: set[Path]) -> None:
    """Sync the folders above each file's own folder. `write_object` has synced the rest."""
    above = {parent for own in {file.parent for file in files} for parent in own.parents}
    run("sync", root, *(parent for parent in above if parent.is_relative_to(root)))


def _make_private(folder: Path) -> None:
    folder.chmod(0o700)
    if folder.stat().st_mode & 0o077:
        raise HostError(
            f"The filesystem of {folder} ignores permissions, so other users could read the "
            "master key. Mount the filesystem for root alone, or choose another folder."
        )


@contextmanager
def _locked(folder: Path, kind: int) -> Iterator[None]:
    """Lock the folder itself, because a backup on a read-only disk cannot have a lock file."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HostError(
                f"Another `fireyard backup` command is using {folder}. Try again when it ends."
            ) from None
        yield
    finally:
        os.close(descriptor)
