"""Calling the object store from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

from fireyard.model.errors import Code, UnavailableError
from fireyard.objects import ObjectStore

Result = TypeVar("Result")

_THREADS = 32
_SIGNING_THREADS = 2


class Bucket:
    """The object store, with threads of its own so that an outage there blocks nothing else."""

    def __init__(self, objects: ObjectStore) -> None:
        self._objects = objects
        self._threads = ThreadPoolExecutor(_THREADS, "bucket")
        self._signing_threads = ThreadPoolExecutor(_SIGNING_THREADS, "signing")

    async def call(self, work: Callable[[ObjectStore], Result]) -> Result:
        """Run `work` in a thread, and report a failure of the store as `storage_failed`."""
        return await self._run(self._threads, work)

    async def sign(self, work: Callable[[ObjectStore], Result]) -> Result:
        """Like `call`, for work that only signs links. It never waits behind calls to the store."""
        return await self._run(self._signing_threads, work)

    async def _run(self, threads: Executor, work: Callable[[ObjectStore], Result]) -> Result:
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(threads, work, self._objects)
        except OSError as error:
            detail = f"The object store failed. {error}"
            raise UnavailableError(Code.STORAGE_FAILED, detail) from error
