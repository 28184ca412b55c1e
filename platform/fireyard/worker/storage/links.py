"""Reading and writing objects through links: signed URLs for S3, or paths for a folder.

A transfer may take any time in total. It fails when it stops making progress.
"""

import asyncio
import io
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path

import aiohttp
from yarl import URL

from fireyard.model import limits
from fireyard.model.storage import Link
from fireyard.objects.folder import write_object
from fireyard.objects.measured import counting
from fireyard.packs.errors import DamagedError
from fireyard.serving.retry import retry
from fireyard.system.threads import in_thread

NewLink = Callable[[], Awaitable[Link]]

# A transfer has stalled if it moves less than one step in this time.
_STALL_SECONDS = 60
_STEP_BYTES = 256 * limits.KIB
_RETRY_SECONDS = 5
_ERROR_BYTES = 4096


class _RequestError(OSError):
    """A request to S3 failed, and is worth repeating with a new link."""


class LinkClient:
    """Follows links. A failure is an `OSError`, and a missing object a `DamagedError`."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        threads: Executor,
        stall_seconds: float = _STALL_SECONDS,
    ) -> None:
        self._session = session
        self._threads = threads
        self._stall_seconds = stall_seconds
        self._tls = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE"))

    async def read(
        self, link: Link, new_link: NewLink, start: int = 0, end: int = limits.GIB
    ) -> bytes | bytearray:
        """Return a range of an object, or as much of the range as exists.

        After a broken connection or an expired link, the read continues from where it stopped.
        """
        if path := _path_in(link):
            with counting("open"):
                return await in_thread(lambda: _read_file(link, path, start, end), self._threads)
        data, unused = bytearray(), [link]

        async def attempt() -> bool:
            before = len(data)
            try:
                await self._get(unused.pop() if unused else await new_link(), start, end, data)
            except _RequestError:
                if len(data) < before + _STEP_BYTES:
                    raise
                return False  # Progress restarts the time that is allowed for retries.
            return True

        while not await _retrying(attempt):
            pass
        return data

    async def write(self, new_link: NewLink, content: bytes) -> None:
        """Write one object."""

        async def attempt() -> None:
            if path := _path_in(link := await new_link()):
                with counting("put"):
                    await in_thread(lambda: write_object(path, io.BytesIO(content)), self._threads)
            else:
                await self._put(link, content)

        await _retrying(attempt)

    async def _get(self, link: Link, start: int, end: int, data: bytearray) -> None:
        """Append the rest of the range to `data`."""
        offset = start + len(data)
        headers = {"Range": f"bytes={offset}-{end - 1}"}
        async with (
            self._watching(link, "open") as note_progress,
            self._request("GET", link, headers) as response,
        ):
            if response.status == HTTPStatus.NOT_FOUND:
                raise DamagedError(link.key, "it is missing")
            if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                raise await _error_in(link, response)
            async for chunk in response.content.iter_any():
                if (len(data) + len(chunk)) // _STEP_BYTES > len(data) // _STEP_BYTES:
                    note_progress()
                data += chunk

    async def _put(self, link: Link, content: bytes) -> None:
        async with self._watching(link, "put") as note_progress:

            async def send() -> AsyncIterator[memoryview]:
                for at in range(0, len(content), _STEP_BYTES):
                    yield memoryview(content)[at : at + _STEP_BYTES]
                    note_progress()

            headers = {"Content-Length": str(len(content))}
            async with self._request("PUT", link, headers, send()) as response:
                if response.status != HTTPStatus.OK:
                    raise await _error_in(link, response)

    @asynccontextmanager
    async def _request(
        self, method: str, link: Link, headers: dict[str, str], body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._session.request(
            method,
            URL(link.url, encoded=True),  # Any other encoding would not match the signature.
            headers=link.headers | headers,
            data=body,
            ssl=self._tls,
            allow_redirects=False,
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(sock_connect=10),
        ) as response:
            yield response

    @asynccontextmanager
    async def _watching(self, link: Link, call: str) -> AsyncIterator[Callable[[], None]]:
        """Time out and count one request. Yields the function that restarts the timeout."""
        clock = asyncio.get_running_loop().time
        is_over = False

        def note_progress() -> None:
            if not (is_over or timeout.expired()):
                timeout.reschedule(clock() + self._stall_seconds)

        with counting(call):
            try:
                async with asyncio.timeout(self._stall_seconds) as timeout:
                    yield note_progress
            except (aiohttp.ClientError, TimeoutError) as error:
                # The text of these errors may contain the URL.
                stalled = f"the transfer made no progress for {self._stall_seconds:g} seconds"
                cause = stalled if timeout.expired() else type(error).__name__
                raise _RequestError(f"{link.key}: {cause}") from None
            finally:
                is_over = True


async def _retrying(attempt: Callable[[], Awaitable[bool | None]]) -> bool | None:
    return await retry(
        attempt,
        when=lambda error: isinstance(error, _RequestError),
        timeout=_RETRY_SECONDS,
        interval=0.1,
        max_interval=1,
    )


async def _error_in(link: Link, response: aiohttp.ClientResponse) -> _RequestError:
    """Describe an error by S3's code alone, because the rest may repeat the signature."""
    body = await response.content.read(_ERROR_BYTES)
    code = body.partition(b"<Code>")[2].partition(b"<")[0].decode(errors="replace")
    return _RequestError(f"{link.key}: HTTP {response.status} {code}".rstrip())


def _path_in(link: Link) -> Path | None:
    url = URL(link.url, encoded=True)
    return Path(url.path) if url.scheme == "file" else None


def _read_file(link: Link, path: Path, start: int, end: int) -> bytes:
    try:
        with path.open("rb") as file:
            length = min(end, os.fstat(file.fileno()).st_size) - start
            return os.pread(file.fileno(), max(0, length), start)
    except FileNotFoundError as error:
        raise DamagedError(link.key, "it is missing") from error
