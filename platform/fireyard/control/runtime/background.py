import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from fireyard.model.errors import FireyardError

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Background:
    """Work that goes on whether or not the request that began it is still there."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._named: set[str] = set()

    def start(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def start_once(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        """Unless work of that name is still going on."""
        if name in self._named:
            return work.close()
        self._named.add(name)
        return self.start(work).add_done_callback(lambda _: self._named.remove(name))

    @property
    def tasks(self) -> set[asyncio.Task[Any]]:
        return set(self._tasks)

    async def cancel_all(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        # A FireyardError is an outage or a refusal. What must still be done is in the database.
        if error is not None and not isinstance(error, FireyardError):
            log.error("background work failed", exc_info=error)


async def until_first_ends(*works: Coroutine[Any, Any, None]) -> None:
    """Run them together until one returns or raises. The others are cancelled."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
