"""The object store, for data that must outlive a host: S3, or a folder on one machine."""

import shutil
from io import BufferedIOBase
from pathlib import Path
from typing import Protocol

from fireyard.model import limits
from fireyard.objects.folder import FolderStore
from fireyard.objects.measured import MeasuredStore
from fireyard.objects.versions import ObjectVersion


class ObjectStore(Protocol):
    """Streams objects by key. Writes are atomic, calls block, and failures are `OSError`s."""

    def exists(self, key: str) -> bool:
        """Return whether there is an object with this key."""

    def version_of(self, key: str) -> ObjectVersion | None:
        """Return the object's size and tag, or None if there is no such object."""

    def open(self, key: str) -> BufferedIOBase:
        """Open the object for reading. Raise `FileNotFoundError` if there is no such object."""

    def put(self, key: str, source: BufferedIOBase) -> None:
        """Create or replace the object with the content of `source`."""

    def delete(self, key: str) -> None:
        """Delete the object, if it exists."""


def open_object_store(location: str, part_bytes: int = 40 * limits.MIB) -> ObjectStore:
    """Open a bucket (`s3://NAME`) or a folder.

    An upload to S3 holds a few parts of `part_bytes` in memory, and may have 10,000 parts. With
    the default, the largest sandbox fits.
    """
    if location.startswith("s3://"):
        from fireyard.objects.s3 import S3Store  # boto3 is slow to load.

        return MeasuredStore(S3Store(location.removeprefix("s3://").rstrip("/"), part_bytes))
    return MeasuredStore(FolderStore(Path(location)))


def put_if_absent(objects: ObjectStore, key: str, file: Path) -> None:
    """Upload `file`, unless the key already has an object."""
    if not objects.exists(key):
        with file.open("rb") as source:
            objects.put(key, source)


def download(objects: ObjectStore, key: str, new_file: Path) -> None:
    """Copy an object to a file that does not exist yet."""
    with objects.open(key) as source, new_file.open("xb") as copy:
        shutil.copyfileobj(source, copy, limits.MIB)
