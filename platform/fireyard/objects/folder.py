import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase, BufferedWriter
from pathlib import Path

from fireyard.model import limits
from fireyard.objects.versions import ObjectVersion


class FolderStore:
    """Objects as files, for a platform on one machine."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def exists(self, key: str) -> bool:
        return (self._root / key).exists()

    def version_of(self, key: str) -> ObjectVersion | None:
        try:
            found = (self._root / key).stat()
        except FileNotFoundError:
            return None
        return ObjectVersion(found.st_size, f"{found.st_ino}-{found.st_ctime_ns}")

    def open(self, key: str) -> BufferedIOBase:
        return (self._root / key).open("rb")

    def put(self, key: str, source: BufferedIOBase) -> None:
        path = self._root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        # It has a fixed name, so that whatever a crash leaves goes with the object.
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

    def delete(self, key: str) -> None:
        for path in (self._root / key, _partial_of(self._root / key)):
            with suppress(FileNotFoundError):
                path.unlink()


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
