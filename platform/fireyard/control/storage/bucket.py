"""Calling the object store from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fireyard.model.errors import Code, UnavailableError
from fireyard.objects import ObjectStore

Result = TypeVar("Result")

_THREADS = 32


class Bucket:
    """The object store, with threads of its own so that an outage there blocks nothing else."""

    def __init__(self, objects: ObjectStore) -> None:
        self._objects = objects
        self._threads = ThreadPoolExecutor(_THREADS, "bucket")

    async def call(self, work: Callable[[ObjectStore], Result]) -> Result:
        """Run `work` in a thread, and report a failure of the store as `storage_failed`."""
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, work, self._objects)
        except OSError as error:
            detail = f"The object store failed. {error}"
            raise UnavailableError(Code.STORAGE_FAILED, detail) from error
