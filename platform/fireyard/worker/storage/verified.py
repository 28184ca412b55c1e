"""The object store, with a record of the objects that this host knows to be intact.

Reading every base, volume and template again at each suspend would be too slow. So the host records
an object's version whenever it writes the object or checks its content, and reads the object again
only if the store reports another version. Every call blocks.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path

from fireyard.model.ids import derived_id
from fireyard.objects import ObjectStore
from fireyard.objects.versions import ObjectVersion
from fireyard.worker.storage.archive import DamagedError

log = logging.getLogger(__name__)

_REMEMBERED = 4096


class VerifiedObjects:
    """Wraps the object store, and keeps a marker file for each verified object version."""

    def __init__(self, objects: ObjectStore, worker_dir: Path) -> None:
        self._objects = objects
        self._folder = worker_dir / "verified-objects" / "v1"

    @contextmanager
    def reading(self, key: str) -> Iterator[BufferedIOBase]:
        """Yield the object. The block must check all its content, and raise if that is damaged."""
        version = self._objects.version_of(key)
        with self._objects.open(key) as source:
            yield source
        if version:
            self._remember(key, version)

    def put(self, key: str, source: BufferedIOBase) -> None:
        """Upload an object, and record its new version as intact."""
        self._objects.put(key, source)
        if version := self._objects.version_of(key):
            self._remember(key, version)

    def size_if_intact(self, key: str, check: Callable[[BufferedIOBase], None]) -> int | None:
        """Return the object's size, or None if it is missing or `check` raises DamagedError."""
        version = self._objects.version_of(key)
        if version is None:
            return None
        if not self._marker(key, version).exists():
            try:
                with self._objects.open(key) as source:
                    check(source)
            except DamagedError as error:
                log.warning("object %s is damaged: %s", key, error)
                return None
        self._remember(key, version)
        return version.size

    def _marker(self, key: str, version: ObjectVersion) -> Path:
        return self._folder / derived_id(key, str(version.size), version.tag)

    def _remember(self, key: str, version: ObjectVersion) -> None:
        with suppress(OSError):  # A lost marker only causes another read.
            self._folder.mkdir(parents=True, exist_ok=True)
            self._marker(key, version).touch()
            if len(markers := list(self._folder.iterdir())) > _REMEMBERED:
                markers.sort(key=lambda marker: marker.stat().st_mtime)
                for marker in markers[: _REMEMBERED // 2]:
                    marker.unlink()
