"""An object store in a local folder."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase, BufferedWriter
from pathlib import Path

from fireyard.model import limits
from fireyard.model.storage import Link
from fireyard.objects.versions import ObjectVersion


class FolderStore:
    """An `ObjectStore` that keeps objects as files, for a platform on one machine."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def exists(self, key: str) -> bool:
        """Return whether the object's file exists."""
        return (self._root / key).exists()

    def version_of(self, key: str) -> ObjectVersion | None:
        """Return the file's size, tagged with its inode and change time, or None if missing."""
        try:
            found = (self._root / key).stat()
        except FileNotFoundError:
            return None
        return ObjectVersion(found.st_size, f"{found.st_ino}-{found.st_ctime_ns}")

    def open(self, key: str) -> BufferedIOBase:
        """Open the object's file for reading."""
        return (self._root / key).open("rb")

    def put(self, key: str, source: BufferedIOBase) -> None:
        """Create or replace the object's file."""
        write_object(self._root / key, source)

    def list(self, prefix: str) -> dict[str, ObjectVersion]:
        """Return the files in the prefix's folder, including any that a crash left unfinished."""
        keys = (prefix + path.name for path in (self._root / prefix).glob("*"))
        return {key: version for key in keys if (version := self.version_of(key))}

    def link_to_read(self, key: str) -> Link:
        """Return the file's path. Workers run as root on this machine, so it restricts nothing."""
        return Link(key=key, url=(self._root / key).absolute().as_uri())

    def link_to_write(self, key: str, sha256: str, size: int) -> Link:
        """Return the file's path."""
        return self.link_to_read(key)

    def delete(self, key: str) -> None:
        """Remove the object's file, and any temporary file that a crash left."""
        for path in (self._root / key, _partial_of(self._root / key)):
            with suppress(FileNotFoundError):
                path.unlink()
        if key.startswith("packs/"):  # Each save has a folder, which is never written again.
            with suppress(OSError):
                (self._root / key).parent.rmdir()


def write_object(path: Path, source: BufferedIOBase) -> None:
    """Write a temporary file, sync it, and rename it over the object's file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The temporary file has a fixed name, so that `delete` finds it after a crash.
    partial = _partial_of(path)
    with _sole_writer(partial) as new:
        try:
            shutil.copyfileobj(source, new, limits.MIB)
            new.flush()
            os.fsync(new.fileno())
            partial.replace(path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextmanager
def _sole_writer(path: Path) -> Iterator[BufferedWriter]:
    """Open an empty file at `path`, waiting for any other host that is writing the same object."""
    while True:
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if _is_named(file, path):  # Otherwise the previous writer renamed or removed the file.
                file.truncate(0)
                yield file
                return


def _is_named(file: BufferedWriter, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _partial_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")
