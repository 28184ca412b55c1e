"""Sends requests to the API, with authentication, retries, paging, and errors as exceptions."""

import asyncio
import json
import os
import random
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote, urlencode

import httpx
from pydantic import BaseModel, ValidationError

from fireyard.client.connections import LOOPBACK_HOSTS, shared_pool, tls_context
from fireyard.client.discovery import find_connection
from fireyard.model.errors import (
    Code,
    FireyardError,
    InvalidRequestError,
    Problem,
    UnavailableError,
    error_from_problem,
)
from fireyard.model.fields import Page
from fireyard.model.ids import new_id
from fireyard.model.limits import WAIT_SECONDS

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

Result = TypeVar("Result", bound=BaseModel)

DEFAULT_RETRY_SECONDS = 30.0

_TIMEOUT = httpx.Timeout(660, connect=10)
# An event stream has heartbeats, so a long silence means that the connection is dead.
_EVENTS_TIMEOUT = httpx.Timeout(120, connect=10)
_LONGEST_OPERATION_SECONDS = 6 * 3600
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_FIRST_DELAY_SECONDS = 0.1
_LONGEST_DELAY_SECONDS = 3.0


@dataclass(frozen=True)
class Call:
    """One API request, which may be sent several times with the same idempotency key."""

    method: str
    path: str
    query: Mapping[str, Any] = field(default_factory=dict)
    json: Mapping[str, Any] | None = None
    content: Callable[[], bytes | AsyncIterable[bytes]] | None = None
    """Returns the body from its start. Called once for each attempt."""
    headers: Mapping[str, str] = field(default_factory=dict)
    is_repeatable: bool = True
    """False if sending the call twice could act twice."""
    idempotency_key: str = field(default_factory=new_id)
    waits_until: float | None = None
    """When a create stops queueing, by `time.monotonic`. Each attempt sends what is left."""

    @property
    def wait_left(self) -> float:
        """The seconds for which the call may still queue."""
        return max(0, (self.waits_until or 0) - time.monotonic())


class Backoff:
    """Exponential backoff with jitter. The deadline is `seconds` after the first failure."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline: float | None = None
        self._delay = _FIRST_DELAY_SECONDS

    def extend_to(self, deadline: float) -> None:
        """Keep trying until at least this time, by `time.monotonic`."""
        self._deadline = max(self._deadline or time.monotonic() + self._seconds, deadline)

    async def wait_or_raise(self, error: FireyardError) -> None:
        """Sleep before the next attempt, or raise `error` if that would pass the deadline."""
        self._deadline = self._deadline or time.monotonic() + self._seconds
        delay = (error.retry_after or 0) + random.uniform(0, self._delay)
        if time.monotonic() + delay > self._deadline:
            raise error
        self._delay = min(2 * self._delay, _LONGEST_DELAY_SECONDS)
        await asyncio.sleep(delay)


class Transport:
    """Sends calls to one platform with one API key."""

    def __init__(self, url: str | None, api_key: str | None, retry_seconds: float) -> None:
        self.connection = find_connection(url, api_key)
        self.url = self.connection.url
        self.retry_seconds = retry_seconds

    @asynccontextmanager
    async def open(self, call: Call) -> AsyncIterator[httpx.Response]:
        """Send a call, and yield the successful response with its body still unread."""
        response = await self._send_until_accepted(call, read_body=False)
        try:
            yield response
        except httpx.TransportError as error:
            raise self.lost(error) from error
        finally:
            await response.aclose()

    async def send(self, call: Call) -> httpx.Response:
        """Send a call, and return the successful response with its body read."""
        return await self._send_until_accepted(call, read_body=True)

    async def fetch(self, kind: type[Result], call: Call) -> Result:
        """Send a call, and parse the response as `kind`."""
        return kind.model_validate_json((await self.send(call)).content)

    async def each(
        self, kind: type[Result], path: str, method: str = "GET", /, **query: object
    ) -> AsyncGenerator[Result, None]:
        """Yield every item of a list route, fetching one page at a time."""
        while True:
            page = await self.fetch(Page[Any], Call(method, path, query))
            for item in page.items:
                yield kind.model_validate(item)
            if page.next_cursor is None:
                return
            query["cursor"] = page.next_cursor

    async def open_websocket(self, path: str, query: Mapping[str, Any]) -> "ClientConnection":
        """Open a WebSocket to a route, and retry as for a call. The caller must close it."""
        from websockets.asyncio.client import connect  # Most programs never need this import.
        from websockets.exceptions import InvalidHandshake, InvalidStatus

        url, ca = self.url + path + _query_string(query), self.connection.ca_certificate
        backoff = Backoff(self.retry_seconds)
        while True:
            try:
                return await connect(
                    "ws" + url.removeprefix("http"),
                    additional_headers={"Authorization": f"Bearer {self.connection.api_key}"},
                    ssl=tls_context(ca) if url.startswith("https:") else None,
                    proxy=None if httpx.URL(url).host in LOOPBACK_HOSTS else True,
                    compression=None,
                    open_timeout=_TIMEOUT.read,  # The sandbox may have to resume first.
                    ping_timeout=None,  # A pong waits behind any data that is not being read.
                )
            except InvalidStatus as denial:
                sent, request = denial.response, httpx.Request("GET", url)
                headers, body = list(sent.headers.raw_items()), bytes(sent.body)
                error = _error_from_response(
                    httpx.Response(sent.status_code, headers=headers, content=body, request=request)
                )
            except (OSError, InvalidHandshake) as fault:
                error = self.lost(fault)
            if error.status not in (429, 503) or error.code == Code.QUOTA_EXCEEDED:
                raise error
            await backoff.wait_or_raise(error)

    def lost(self, cause: object) -> UnavailableError:
        """Return the error to raise when the connection to the platform fails."""
        return UnavailableError(Code.UNREACHABLE, f"No answer from Fireyard at {self.url}: {cause}")

    async def _send_until_accepted(self, call: Call, read_body: bool) -> httpx.Response:
        pool = await shared_pool(self.connection.ca_certificate)
        backoff = Backoff(self.retry_seconds)
        give_up_at = time.monotonic() + _LONGEST_OPERATION_SECONDS
        while True:
            sent_at = time.monotonic()
            try:
                response = await pool.send(self._build(pool, call), stream=not read_body)
                if response.is_success:
                    return response
                await response.aread()
            except httpx.TransportError as fault:
                if isinstance(fault, httpx.ConnectError) and (
                    detail := _describe_tls_failure(self.url, fault)
                ):
                    raise InvalidRequestError(Code.NOT_CONFIGURED, detail, "url") from fault
                error: FireyardError = self.lost(str(fault) or type(fault).__name__)
                may_have_acted = not isinstance(fault, _NEVER_SENT)
                has_timed_out = isinstance(fault, httpx.ReadTimeout)
            else:
                error = _error_from_response(response)
                # A 503 can follow a commit whose reply was lost. A 429 precedes any work.
                may_have_acted = error.status == 503
                has_timed_out = response.status_code == 504
            if error.status not in (429, 503) or error.code == Code.QUOTA_EXCEEDED:
                raise error
            if call.waits_until and error.code == Code.NO_CAPACITY and not call.wait_left:
                raise error
            if may_have_acted and not call.is_repeatable:
                raise _not_retried(error)
            # Saving or restoring a large sandbox can outlast a request. A repeat waits for the
            # same operation, and control ends an operation that makes no progress.
            was_slow = sent_at + self.retry_seconds < time.monotonic() < give_up_at
            if has_timed_out and was_slow and call.method in ("POST", "DELETE"):
                backoff = Backoff(self.retry_seconds)
            backoff.extend_to(call.waits_until or 0)
            await backoff.wait_or_raise(error)

    def _build(self, pool: httpx.AsyncClient, call: Call) -> httpx.Request:
        headers = {
            "Authorization": f"Bearer {self.connection.api_key}",
            "Idempotency-Key": call.idempotency_key,
            **call.headers,
        }
        content = call.content() if call.content else None
        if call.json is not None:
            wait = {"wait": min(call.wait_left, WAIT_SECONDS)} if call.waits_until else {}
            content, headers["Content-Type"] = _as_json({**call.json, **wait}), "application/json"
        url = self.url + call.path + _query_string(call.query)
        timeout = _EVENTS_TIMEOUT if headers.get("Accept") == "text/event-stream" else _TIMEOUT
        return pool.build_request(
            call.method, url, content=content, headers=headers, timeout=timeout
        )


def segment(name: str) -> str:
    """Escape a name for use as one segment of a URL's path."""
    return quote(name, safe="", errors="replace").replace(".", "%2E") or "%20"


def _as_json(body: Mapping[str, Any]) -> bytes:
    def plain(value: object) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, BaseModel):
            return value.model_dump(mode="json")
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")

    return json.dumps(body, default=plain).encode()


def _query_string(query: Mapping[str, Any]) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    try:
        return f"?{urlencode(given, doseq=True)}" if given else ""
    except UnicodeEncodeError as error:
        detail = f"{error.object!r} is not valid Unicode."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail) from None


def _error_from_response(response: httpx.Response) -> FireyardError:
    wait = response.headers.get("retry-after", "")
    try:
        problem = Problem.model_validate_json(response.content)
    except ValidationError:
        detail = (
            f"{response.url.host} answered {response.status_code}, but not as Fireyard does. "
            "Check FIREYARD_URL, and that the platform is running."
        )
        if response.status_code in (502, 503, 504):  # A load balancer with no replica behind it.
            return UnavailableError(Code.UNREACHABLE, detail)
        return FireyardError(Code.UNREACHABLE, detail)
    return error_from_problem(problem, int(wait) if wait.isdecimal() else None)


def _not_retried(error: FireyardError) -> FireyardError:
    """Return the error to raise for a failed call that must not be sent twice."""
    if error.code not in (Code.UNREACHABLE, Code.DATABASE_UNAVAILABLE):
        return error
    advice = "The request may have taken effect. Check before you send it again."
    return UnavailableError(error.code, f"{error.detail.rstrip('.')}. {advice}")


def find_platform(url: str | None, api_key: str | None) -> tuple[str, str]:
    """Return the URL and the API key that a client with these arguments would use."""
    connection = find_connection(url, api_key)
    return connection.url, connection.api_key


def _describe_tls_failure(url: str, fault: BaseException | None) -> str | None:
    """Return a message if the fault is a TLS failure that no retry can fix."""
    while fault and not isinstance(fault, ssl.SSLError):
        fault = fault.__cause__ or fault.__context__
    if isinstance(fault, ssl.SSLCertVerificationError):
        return (
            f"The TLS certificate of {url} is not trusted: {fault.verify_message.rstrip('.')}. "
            "If the platform has its own CA, get the CA's certificate from the operator, and run "
            f"`fireyard login {url} --ca-file FILE` or set SSL_CERT_FILE."
        )
    if getattr(fault, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return f"{url} does not serve TLS. Check the URL's scheme and port."
    return None
