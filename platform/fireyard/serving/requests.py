"""Middleware that gives each request an id, a trace span, a latency sample and a log line."""

import asyncio
import logging
import re
import time
from collections.abc import Callable
from contextlib import nullcontext

from prometheus_client import Histogram
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fireyard.model.ids import new_id, redact_api_keys
from fireyard.serving import logs, tracing
from fireyard.serving.metrics import SECONDS_BUCKETS

log = logging.getLogger(__name__)

_RESPONSE_SECONDS = Histogram(
    "fireyard_http_response_seconds",
    "Time from a request to the first byte of its response.",
    ["operation", "status"],
    buckets=SECONDS_BUCKETS,
)
_REQUEST_ID = re.compile(r"[A-Za-z0-9._:=-]{1,128}")
_SANDBOX_ID = re.compile(r"/sandboxes/(?!batch$)([a-z0-9]{1,64})(/|$)")


class ObserveRequests:
    """Measures every HTTP request, and logs the requests that write or that fail with a 5xx."""

    def __init__(
        self,
        app: ASGIApp,
        routine: str,
        on_response: Callable[[int], None] | None = None,
    ) -> None:
        """Paths that match `routine` are only measured, unless they fail."""
        self._app = app
        self._routine = re.compile(routine)
        self._on_response = on_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one request, and add its id to the response's headers."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, headers = time.monotonic(), Headers(scope=scope)
        offered = redact_api_keys(headers.get(tracing.REQUEST_ID_HEADER, ""))
        ids = {"request_id": offered if _REQUEST_ID.fullmatch(offered) else new_id()}
        if named := _SANDBOX_ID.search(scope["path"]):
            ids["sandbox_id"] = named[1]
        logs.begin(**ids)
        is_routine = bool(self._routine.search(scope["path"]))
        status = None

        async def observing(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, seconds = message["status"], time.monotonic() - started
                # Record the request later, so that the response is not delayed.
                asyncio.get_running_loop().call_soon(
                    self._record, scope, status, seconds, is_routine
                )
                own = (tracing.REQUEST_ID_HEADER.encode(), ids["request_id"].encode())
                message["headers"] = [*message.get("headers", ()), own]
            await send(message)

        with nullcontext() if is_routine else tracing.span("request", headers, **ids) as span:
            try:
                return await self._app(scope, receive, observing)
            except Exception:
                if status is None:  # An outer middleware sends the 500.
                    self._record(scope, status := 500, time.monotonic() - started, is_routine)
                raise
            finally:
                if span:
                    span.update_name(_operation(scope))
                    span.set_attribute("http.response.status_code", status or 0)

    def _record(self, scope: Scope, status: int, seconds: float, is_routine: bool) -> None:
        operation = _operation(scope)
        _RESPONSE_SECONDS.labels(operation, status).observe(seconds)
        if self._on_response and not is_routine:
            self._on_response(status)
        if status >= 500 or not (is_routine or scope["method"] in ("GET", "HEAD")):
            # Not the path or the query: a signed URL is a secret.
            fields = {"status": status, "seconds": round(seconds, 4)}
            level = logging.WARNING if status >= 500 else logging.INFO
            log.log(level, "%s", operation, extra={"fields": fields})


def _operation(scope: Scope) -> str:
    return getattr(scope.get("endpoint"), "__name__", "none")
