"""Background tasks: work that continues after the request that started it has ended."""

import asyncio
import logging
from collections.abc import Coroutine, Hashable
from typing import Any, TypeVar

from fireyard.model.errors import FireyardError

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Background:
    """Owns a process's background tasks, logs their crashes, and cancels them at shutdown."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._by_key: dict[Hashable, asyncio.Task[Any]] = {}

    def start(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """Run `work` in a new task."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def start_once(self, key: Hashable, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """Return the running task for `key`. If there is none, start `work` as that task."""
        if key in self._by_key:
            work.close()
        else:
            self._by_key[key] = self.start(work)
            self._by_key[key].add_done_callback(lambda _: self._by_key.pop(key))
        return self._by_key[key]

    def is_running(self, key: Hashable) -> bool:
        """Return whether `start_once` has a task for `key`."""
        return key in self._by_key

    @property
    def tasks(self) -> set[asyncio.Task[Any]]:
        """The tasks that are still running."""
        return set(self._tasks)

    async def cancel_all(self) -> None:
        """Cancel every task, and wait until all have ended."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        # A FireyardError is expected. Unfinished work is retried from the database.
        if error is not None and not isinstance(error, FireyardError):
            log.error("background work failed", exc_info=error)


async def until_first_ends(*works: Coroutine[Any, Any, None]) -> None:
    """Run the coroutines together until one returns or raises, then cancel the others."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
