"""The object store: what must outlive any one host. It is S3, or a folder on one machine."""

import shutil
from io import BufferedIOBase
from pathlib import Path
from typing import Protocol

from fireyard.model import limits
from fireyard.objects.folder import FolderStore
from fireyard.objects.measured import MeasuredStore


class ObjectStore(Protocol):
    """An object appears whole or not at all, and is streamed. Failures are OSErrors."""

    def exists(self, key: str) -> bool: ...

    def open(self, key: str) -> BufferedIOBase:
        """Raises FileNotFoundError if there is no such object."""

    def put(self, key: str, source: BufferedIOBase) -> None: ...

    def delete(self, key: str) -> None:
        """It is no error if there is no such object."""


def open_object_store(location: str) -> ObjectStore:
    if location.startswith("s3://"):
        from fireyard.objects.s3 import S3Store  # boto3 is slow to load.

        return MeasuredStore(S3Store(location.removeprefix("s3://").rstrip("/")))
    return MeasuredStore(FolderStore(Path(location)))


def put_if_absent(objects: ObjectStore, key: str, file: Path) -> None:
    if not objects.exists(key):
        with file.open("rb") as source:
            objects.put(key, source)


def download(objects: ObjectStore, key: str, new_file: Path) -> None:
    with objects.open(key) as source, new_file.open("xb") as copy:
        shutil.copyfileobj(source, copy, limits.MIB)
