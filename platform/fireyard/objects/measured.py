"""Metrics for calls to the object store."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from typing import TYPE_CHECKING

from prometheus_client import Counter

from fireyard.model.storage import Link
from fireyard.objects.versions import ObjectVersion

if TYPE_CHECKING:
    from fireyard.objects import ObjectStore

_CALLS = Counter("fireyard_object_store_calls", "Calls to the object store.", ["call", "outcome"])
for _call in ("exists", "open", "put", "delete"):
    _CALLS.labels(_call, "done")
    _CALLS.labels(_call, "failed")


class MeasuredStore:
    """An `ObjectStore` that passes each call to another store, and counts the outcomes."""

    def __init__(self, store: "ObjectStore") -> None:
        self._store = store

    def exists(self, key: str) -> bool:
        """Check for the object, counted as `exists`."""
        with counting("exists"):
            return self._store.exists(key)

    def version_of(self, key: str) -> ObjectVersion | None:
        """Look up the object's version, also counted as `exists`."""
        with counting("exists"):
            return self._store.version_of(key)

    def open(self, key: str) -> BufferedIOBase:
        """Open the object, counted as `open`. Errors in later reads are not counted."""
        with counting("open"):
            return self._store.open(key)

    def put(self, key: str, source: BufferedIOBase) -> None:
        """Write the object, counted as `put`."""
        with counting("put"):
            self._store.put(key, source)

    def list(self, prefix: str) -> dict[str, ObjectVersion]:
        """List a prefix, also counted as `exists`."""
        with counting("exists"):
            return self._store.list(prefix)

    def link_to_read(self, key: str) -> Link:
        """Sign a link, which needs no call to the store."""
        return self._store.link_to_read(key)

    def link_to_write(self, key: str, sha256: str, size: int) -> Link:
        """Sign a link, which needs no call to the store."""
        return self._store.link_to_write(key, sha256, size)

    def delete(self, key: str) -> None:
        """Delete the object, counted as `delete`."""
        with counting("delete"):
            self._store.delete(key)


@contextmanager
def counting(call: str) -> Iterator[None]:
    """Count the block as one call to the object store."""
    try:
        yield
    except OSError:
        _CALLS.labels(call, "failed").inc()
        raise
    _CALLS.labels(call, "done").inc()
