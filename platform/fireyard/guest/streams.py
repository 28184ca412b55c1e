"""What the agent holds open for the host: output readers, transfers, watches and connections.

A stream is leased, and not tied to a connection. It therefore survives a dropped channel or a
worker restart, but still closes when the host stops renewing the lease.
"""

import threading
import time
from dataclasses import dataclass
from typing import Protocol, TypeVar

from .errors import CallError


class Closeable(Protocol):
    """A resource that a stream can hold."""

    def close(self) -> None:
        """Release the resource."""


Resource = TypeVar("Resource", bound=Closeable)


@dataclass
class _Lease:
    resource: Closeable
    seconds: float
    renewed_at: float
    is_lingering: bool = False


class Streams:
    """The open streams, with a thread that closes each stream when its lease runs out."""

    def __init__(self) -> None:
        self._leases: dict[str, _Lease] = {}
        self._changed = threading.Condition()
        threading.Thread(target=self._expire_forever, daemon=True).start()

    def open(self, stream: str, resource: Closeable, lease_seconds: float) -> None:
        """Hold a resource under the id `stream`, and start its lease."""
        with self._changed:
            self._leases[stream] = _Lease(resource, lease_seconds, time.monotonic())
            self._changed.notify()

    def get(self, stream: str, kind: type[Resource]) -> Resource:
        """Return a stream's resource, or raise `stream_lost`."""
        lease = self._leases.get(stream)
        if lease is None or not isinstance(lease.resource, kind):
            raise CallError(
                "stream_lost",
                "The sandbox's agent restarted or was unreachable for too long. Try again.",
            )
        return lease.resource

    def of_kind(self, kind: type[Closeable]) -> list[str]:
        """Return the ids of the streams that hold this kind of resource."""
        with self._changed:
            return [
                name for name, lease in self._leases.items() if isinstance(lease.resource, kind)
            ]

    def renew(self, stream: str) -> None:
        """Restart a stream's lease. An unknown stream is ignored."""
        if lease := self._leases.get(stream):
            lease.renewed_at = time.monotonic()

    def release(self, stream: str, linger_seconds: float) -> None:
        """Close a stream after `linger_seconds`, during which a client may reattach."""
        with self._changed:
            if lease := self._leases.get(stream):
                self._leases[stream] = _Lease(
                    lease.resource, linger_seconds, time.monotonic(), True
                )
                self._changed.notify()

    def is_lingering(self, stream: str) -> bool:
        """Return whether a stream has been released but is not yet closed."""
        return (lease := self._leases.get(stream)) is not None and lease.is_lingering

    def close(self, stream: str) -> None:
        """Close a stream now. An unknown stream is ignored."""
        with self._changed:
            lease = self._leases.pop(stream, None)
        if lease:
            lease.resource.close()

    def close_all(self) -> None:
        """Close every stream."""
        for stream in list(self._leases):
            self.close(stream)

    def _expire_forever(self) -> None:
        while True:
            with self._changed:
                now = time.monotonic()
                remaining = {
                    stream: lease.renewed_at + lease.seconds - now
                    for stream, lease in self._leases.items()
                }
                expired = [stream for stream, seconds in remaining.items() if seconds <= 0]
                if not expired:
                    self._changed.wait(min(remaining.values(), default=None))
            for stream in expired:
                self.close(stream)
