"""Taking build contexts and image archives into the object store, as they arrive."""

import asyncio
import hashlib
import io
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fireyard.control.settings import ControlSettings
from fireyard.model import limits
from fireyard.model.builds import upload_object
from fireyard.model.errors import (
    Code,
    InvalidRequestError,
    NotFoundError,
    RateLimitError,
    TooLargeError,
    UnavailableError,
)
from fireyard.model.ids import new_id
from fireyard.objects import ObjectStore
from fireyard.store import snapshots, stored_objects, uploads
from fireyard.store.database import Database
from fireyard.store.keys import Caller
from fireyard.store.uploads import UploadRow


class Uploads:
    def __init__(self, database: Database, objects: ObjectStore, settings: ControlSettings) -> None:
        self._database = database
        self._objects = objects
        self._stall_seconds = settings.upload_stall_seconds
        self._threads = ThreadPoolExecutor(limits.CONCURRENT_UPLOADS)
        self._senders: list[str] = []

    async def find(self, project_id: str, sha256: str, field: str | None = None) -> UploadRow:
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
        """`size` is what the sender announced, if it did."""
        database, owner, object_id = self._database, caller.organisation_id, new_id()
        _require_small_enough(size)
        await snapshots.require_quota(database, owner)
        await stored_objects.add(database, "upload", owner, [object_id])
        source = _Arriving(body, None if is_only_a_name else sha256, self._stall_seconds)
        await self._store(owner, upload_object(object_id), source)
        await stored_objects.note_stored(database, owner, {object_id: source.size})
        await uploads.add(database, caller.project_id, sha256, object_id)
        return UploadRow(sha256=sha256, bytes=source.size, object_id=object_id)

    async def _store(self, owner: str, key: str, source: "_Arriving") -> None:
        """No organisation may have more than half of those that a replica takes at once."""
        most = limits.CONCURRENT_UPLOADS
        if len(self._senders) >= most or self._senders.count(owner) >= most // 2:
            raise RateLimitError(Code.RATE_LIMITED, "Too many uploads are under way.")
        self._senders.append(owner)
        try:
            buffered = io.BufferedReader(source, limits.MIB)
            await asyncio.wrap_future(self._threads.submit(self._objects.put, key, buffered))
        except OSError as error:
            detail = f"The object store failed. {error}"
            raise UnavailableError(Code.STORAGE_FAILED, detail) from error
        finally:
            self._senders.remove(owner)


class _Arriving(io.RawIOBase):
    """A request's body, for another thread. It raises rather than end with the wrong content."""

    def __init__(
        self, body: AsyncIterator[bytes], sha256: str | None, stall_seconds: float
    ) -> None:
        self.size = 0
        self._body = body
        self._expected = sha256
        self._stall_seconds = stall_seconds
        self._digest = hashlib.sha256()
        self._loop = asyncio.get_running_loop()
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._unread:
            if (part := self._next_part()) is None:
                if self._expected not in (None, found := self._digest.hexdigest()):
                    raise _refusal(f"its SHA-256 is {found}, and not the one in the path")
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

        receiving = asyncio.run_coroutine_threadsafe(receive(), self._loop)
        try:
            return receiving.result(self._stall_seconds)
        except TimeoutError:
            receiving.cancel()
            raise _refusal(f"no bytes arrived for {self._stall_seconds:g} seconds") from None


def _require_small_enough(size: int) -> None:
    if size > limits.UPLOAD_BYTES:
        detail = f"body: the limit for an upload is {limits.UPLOAD_BYTES} bytes."
        raise TooLargeError(Code.BODY_TOO_LARGE, detail, "body")


def _refusal(cause: str) -> InvalidRequestError:
    return InvalidRequestError(Code.INVALID_REQUEST, f"body: {cause}.", "body")
