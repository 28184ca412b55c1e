"""Metrics for calls to the object store."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from typing import TYPE_CHECKING

from prometheus_client import Counter

from fireyard.objects.versions import ObjectVersion

if TYPE_CHECKING:
    from fireyard.objects import ObjectStore

_CALLS = Counter("fireyard_object_store_calls", "Calls to the object store.", ["call", "outcome"])


class MeasuredStore:
    """An `ObjectStore` that passes each call to another store, and counts the outcomes."""

    def __init__(self, store: "ObjectStore") -> None:
        self._store = store
        for call in ("exists", "open", "put", "delete"):
            _CALLS.labels(call, "done")
            _CALLS.labels(call, "failed")

    def exists(self, key: str) -> bool:
        """Check for the object, counted as `exists`."""
        with _counting("exists"):
            return self._store.exists(key)

    def version_of(self, key: str) -> ObjectVersion | None:
        """Look up the object's version, also counted as `exists`."""
        with _counting("exists"):
            return self._store.version_of(key)

    def open(self, key: str) -> BufferedIOBase:
        """Open the object, counted as `open`. Errors in later reads are not counted."""
        with _counting("open"):
            return self._store.open(key)

    def put(self, key: str, source: BufferedIOBase) -> None:
        """Write the object, counted as `put`."""
        with _counting("put"):
            self._store.put(key, source)

    def delete(self, key: str) -> None:
        """Delete the object, counted as `delete`."""
        with _counting("delete"):
            self._store.delete(key)


@contextmanager
def _counting(call: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        _CALLS.labels(call, "failed").inc()
        raise
    _CALLS.labels(call, "done").inc()
