"""A minimal HTTP client for timed requests. The SDK would add as much as a warm create takes."""

import json
import time
from collections.abc import Mapping
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from fireyard.model.ids import new_id
from fireyard.system.programs import HostError

_TIMEOUT_SECONDS = 660
_IDLE_SECONDS = 30

Body = Mapping[str, object] | bytes | None


class StatusError(HostError):
    """The server answered with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class PlainHttp:
    """A client with one keep-alive connection. It is not thread-safe."""

    def __init__(
        self, url: str, api_key: str = "", timeout_seconds: float = _TIMEOUT_SECONDS
    ) -> None:
        parts = urlsplit(url)
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self._connection = kind(parts.netloc, timeout=timeout_seconds)
        self._prefix = parts.path
        self._headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        self._used_at = time.monotonic()

    def open(self, method: str, path: str, body: Body = None, **extra: str) -> HTTPResponse:
        """Send a request, and return a successful response, which the caller must read fully."""
        if time.monotonic() - self._used_at > _IDLE_SECONDS:  # A load balancer may have closed it.
            self.close()
        content = json.dumps(body).encode() if isinstance(body, Mapping) else body
        headers = self._headers | {"Idempotency-Key": new_id()} | extra
        try:
            self._connection.request(method, self._prefix + path, content, headers)
            response = self._connection.getresponse()
        except HTTPException as error:
            raise HostError(f"{method} {path} got no answer: {error!r}") from error
        self._used_at = time.monotonic()
        if response.status >= 300:
            text = response.read().decode(errors="replace")
            raise StatusError(
                f"{method} {path} got {response.status}: {text[:500]}", response.status
            )
        return response

    def timed(self, method: str, path: str, body: Body = None) -> tuple[float, Any]:
        """Return the seconds until the whole reply had arrived, and the reply's JSON."""
        started = time.perf_counter()
        reply = self.open(method, path, body).read()
        return time.perf_counter() - started, reply and json.loads(reply)

    def close(self) -> None:
        """Close the connection. The next request opens a new connection."""
        self._connection.close()
