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
    def __init__(self, store: "ObjectStore") -> None:
        self._store = store
        for call in ("exists", "open", "put", "delete"):
            _CALLS.labels(call, "done")
            _CALLS.labels(call, "failed")

    def exists(self, key: str) -> bool:
        with _counting("exists"):
            return self._store.exists(key)

    def version_of(self, key: str) -> ObjectVersion | None:
        with _counting("exists"):
            return self._store.version_of(key)

    def open(self, key: str) -> BufferedIOBase:
        with _counting("open"):
            return self._store.open(key)

    def put(self, key: str, source: BufferedIOBase) -> None:
        with _counting("put"):
            self._store.put(key, source)

    def delete(self, key: str) -> None:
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
