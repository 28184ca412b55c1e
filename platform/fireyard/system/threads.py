"""Running blocking work from asyncio."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

Result = TypeVar("Result")


async def in_thread(work: Callable[[], Result], executor: Executor | None = None) -> Result:
    """Run `work` in a thread, and return its result.

    Unlike with `asyncio.to_thread`, a cancelled caller waits for the work to end. The caller's
    clean-up therefore never runs at the same time as the work.
    """
    running = asyncio.get_running_loop().run_in_executor(executor, work)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.wait([running])
        raise
