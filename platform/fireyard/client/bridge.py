"""Turns the asyncio SDK's methods into blocking methods with the same signatures and docstrings.

Every call runs on one background event loop. The blocking SDK therefore works from any thread, and
from code that is already inside an event loop, such as a notebook.
"""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    contextmanager,
)
from functools import wraps
from typing import Concatenate, Generic, ParamSpec, TypeVar

Documented = TypeVar("Documented")
Inner = TypeVar("Inner")
Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")

# By process id, because a thread does not survive a fork.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()


class Blocking(Generic[Inner]):
    """The base of a blocking class that wraps an asyncio object."""

    def __init__(self, inner: Inner) -> None:
        self._inner = inner


def wait(work: Awaitable[Result]) -> Result:
    """Run `work` on the background loop, and block until its result is ready."""

    async def awaited() -> Result:
        return await work

    future = asyncio.run_coroutine_threadsafe(awaited(), _background_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # In case the caller was interrupted.


def iterate(items: AsyncGenerator[Result, None]) -> Generator[Result, None, None]:
    """Iterate over an async generator from blocking code."""
    try:
        while True:
            yield wait(anext(items))
    except StopAsyncIteration:
        return
    except GeneratorExit:
        # This may be the garbage collector, on any thread, so it must not wait for the loop.
        if not sys.is_finalizing():
            asyncio.run_coroutine_threadsafe(items.aclose(), _background_loop())
        raise


def blocking(
    method: Callable[Concatenate[Inner, Parameters], Awaitable[Result]],
) -> Callable[Concatenate[Blocking[Inner], Parameters], Result]:
    """Wrap a coroutine method as a method of a `Blocking` class."""

    @wraps(method)
    def call(
        self: Blocking[Inner], /, *args: Parameters.args, **named: Parameters.kwargs
    ) -> Result:
        return wait(method(self._inner, *args, **named))

    return call


def blocking_iterator(
    method: Callable[Concatenate[Inner, Parameters], AsyncGenerator[Result, None]],
) -> Callable[Concatenate[Blocking[Inner], Parameters], Generator[Result, None, None]]:
    """Wrap a method that returns an async generator as a method of a `Blocking` class."""

    @wraps(method)
    def call(
        self: Blocking[Inner], /, *args: Parameters.args, **named: Parameters.kwargs
    ) -> Generator[Result, None, None]:
        return iterate(method(self._inner, *args, **named))

    return call


@contextmanager
def entered(manager: AbstractAsyncContextManager[Result]) -> Iterator[Result]:
    """Use an async context manager from blocking code."""
    stack = AsyncExitStack()
    try:
        yield wait(stack.enter_async_context(manager))
    finally:
        wait(stack.aclose())


def blocking_context(
    method: Callable[Concatenate[Inner, Parameters], AbstractAsyncContextManager[Result]],
) -> Callable[Concatenate[Blocking[Inner], Parameters], AbstractContextManager[Result]]:
    """Wrap a method that returns an async context manager as a method of a `Blocking` class."""

    @wraps(method)
    def call(
        self: Blocking[Inner], /, *args: Parameters.args, **named: Parameters.kwargs
    ) -> AbstractContextManager[Result]:
        return entered(method(self._inner, *args, **named))

    return call


def documented_by(twin: object) -> Callable[[Documented], Documented]:
    """Give a hand-written blocking class or method the full docstring of its asyncio twin."""

    def copy_docstring(target: Documented) -> Documented:
        target.__doc__ = twin.__doc__
        return target

    return copy_docstring


def _background_loop() -> asyncio.AbstractEventLoop:
    pid = os.getpid()
    if pid not in _loops:
        with _starting:
            if pid not in _loops:
                loop = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, name="fireyard", daemon=True).start()
                _loops[pid] = loop
    return _loops[pid]
