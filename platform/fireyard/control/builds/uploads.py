"""Streaming build contexts and image archives into the object store."""

import asyncio
import hashlib
import io
import time
from collections.abc import AsyncIterator
from typing import Any

from fireyard.control.runtime.fair_threads import FairThreads
from fireyard.control.settings import ControlSettings
from fireyard.model import limits
from fireyard.model.errors import (
    Code,
    InvalidRequestError,
    NotFoundError,
    RequestTimeoutError,
    TooLargeError,
    UnavailableError,
)
from fireyard.model.ids import new_id
from fireyard.model.storage import own_key
from fireyard.objects import ObjectStore
from fireyard.store.database import Database
from fireyard.store.storage import snapshots, stored_objects, uploads
from fireyard.store.storage.uploads import UploadRow
from fireyard.store.tenancy.keys import Caller

_WAITING_PER_ORGANISATION = 32
# This much must arrive in each stall period, so that a trickling sender cannot hold a thread.
_PROGRESS_BYTES = 256 * limits.KIB


class Uploads:
    """Stores and finds a project's uploads, which are named by their SHA-256."""

    def __init__(self, database: Database, objects: ObjectStore, settings: ControlSettings) -> None:
        self._database = database
        self._objects = objects
        self.store_location = settings.object_store
        self._stall_seconds = settings.upload_stall_seconds
        self._threads = FairThreads(
            "uploads",
            limits.CONCURRENT_UPLOADS,
            limits.UPLOADS_PER_ORGANISATION,
            _WAITING_PER_ORGANISATION,
        )

    async def find(self, project_id: str, sha256: str, field: str | None = None) -> UploadRow:
        """Return an upload, or raise `NotFoundError` about the request's `field`."""
        if found := await uploads.find(self._database, project_id, sha256):
            return found
        raise NotFoundError(Code.NOT_FOUND, f"The project has no upload {sha256}.", field)

    async def put(
        self,
        caller: Caller,
        sha256: str,
        size: int,
        body: AsyncIterator[bytes],
        is_only_a_name: bool = False,
    ) -> UploadRow:
        """Store `body` as an upload, and check that its hash is `sha256`.

        `size` is the length that the sender announced, or 0. With `is_only_a_name`, `sha256` names
        the upload and is not checked.
        """
        database, owner, object_id = self._database, caller.organisation_id, new_id()
        _require_small_enough(size)
        await snapshots.require_quota(database, owner)
        (stored,) = await stored_objects.add(database, "upload", owner, [object_id])
        source = _BodyReader(body, None if is_only_a_name else sha256, self._stall_seconds)
        await self._store(own_key("upload", object_id), source)
        await stored_objects.note_uploaded(database, stored, source.size)
        await uploads.add(database, caller.project_id, sha256, object_id)
        return UploadRow(sha256=sha256, bytes=source.size, object_id=object_id)

    async def _store(self, key: str, source: "_BodyReader") -> None:
        try:
            await self._threads.run(
                lambda: self._objects.put(key, io.BufferedReader(source, limits.MIB))
            )
        except OSError as error:
            detail = f"The object store failed. {error}"
            raise UnavailableError(Code.STORAGE_FAILED, detail) from error


class _BodyReader(io.RawIOBase):
    """A request's body as a blocking file. Reading raises at the end if the hash is wrong."""

    def __init__(
        self, body: AsyncIterator[bytes], sha256: str | None, stall_seconds: float
    ) -> None:
        self.size = 0
        self._body = body
        self._expected = sha256
        self._stall_seconds = stall_seconds
        self._waited_seconds, self._size_at_progress = 0.0, 0
        self._digest = hashlib.sha256()
        self._loop = asyncio.get_running_loop()
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._unread:
            if (part := self._next_part()) is None:
                if self._expected not in (None, found := self._digest.hexdigest()):
                    raise _invalid_body(f"its SHA-256 is {found}, which differs from the path's")
                return 0
            self._digest.update(part)
            self._unread, self.size = memoryview(part), self.size + len(part)
            _require_small_enough(self.size)
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def _next_part(self) -> bytes | None:
        async def receive() -> bytes | None:
            return await anext(self._body, None)

        if self.size - self._size_at_progress >= _PROGRESS_BYTES:
            self._waited_seconds, self._size_at_progress = 0, self.size
        receiving, started = (
            asyncio.run_coroutine_threadsafe(receive(), self._loop),
            time.monotonic(),
        )
        try:
            return receiving.result(self._stall_seconds - self._waited_seconds)
        except TimeoutError:
            receiving.cancel()
            detail = (
                f"body: under {_PROGRESS_BYTES // limits.KIB} KiB arrived in "
                f"{self._stall_seconds:g} seconds. Send the upload again."
            )
            raise RequestTimeoutError(Code.REQUEST_TIMEOUT, detail, "body") from None
        finally:
            self._waited_seconds += time.monotonic() - started


def _require_small_enough(size: int) -> None:
    if size > limits.UPLOAD_BYTES:
        detail = f"body: the limit for an upload is {limits.UPLOAD_BYTES} bytes."
        raise TooLargeError(Code.BODY_TOO_LARGE, detail, "body")


def _invalid_body(cause: str) -> InvalidRequestError:
    return InvalidRequestError(Code.INVALID_REQUEST, f"body: {cause}.", "body")
