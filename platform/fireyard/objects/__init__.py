"""The object store, for data that must outlive a host: S3, or a folder on one machine."""

from io import BufferedIOBase
from pathlib import Path
from typing import Protocol

from fireyard.model.storage import Link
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

    def list(self, prefix: str) -> dict[str, ObjectVersion]:
        """Return the objects directly under a prefix that ends in a slash, by key."""

    def link_to_read(self, key: str) -> Link:
        """Return a link with which a worker can read the object for `LINK_SECONDS`."""

    def link_to_write(self, key: str, sha256: str, size: int) -> Link:
        """Return a link with which a worker can write exactly this content for `LINK_SECONDS`."""

    def delete(self, key: str) -> None:
        """Delete the object, if it exists."""


def open_object_store(location: str) -> ObjectStore:
    """Open a bucket (`s3://NAME`) or a folder."""
    if location.startswith("s3://"):
        from fireyard.objects.s3 import S3Store  # boto3 is slow to load.

        return MeasuredStore(S3Store(location.removeprefix("s3://").rstrip("/")))
    return MeasuredStore(FolderStore(Path(location)))


def put_if_absent(objects: ObjectStore, key: str, file: Path) -> None:
    """Upload `file`, unless the key already has an object."""
    if not objects.exists(key):
        with file.open("rb") as source:
            objects.put(key, source)
