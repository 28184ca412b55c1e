"""Contexts: named kernels that keep their state between cells."""

import asyncio
import signal
from collections.abc import Callable

from . import events
from .bash import BashKernel
from .events import Send
from .kernel import Kernel, KernelEndedError
from .python import PythonKernel

LANGUAGES: dict[str, Callable[[], Kernel]] = {"python": PythonKernel, "bash": BashKernel}

# A kernel ignores an interrupt that comes just before its cell begins, so interrupts repeat.
_INTERRUPTS = 10
_INTERRUPT_SECONDS = 3


class Context:
    """Runs cells one at a time in a kernel, and starts a new kernel if the old kernel ends."""

    def __init__(self, name: str, language: str, cwd: str, kernel: Kernel | None = None) -> None:
        self.id = name
        self.language = language
        self.cwd = cwd
        self._kernel = kernel
        self._turn = asyncio.Lock()
        self._is_closed = False
        self._interrupters: set[asyncio.Task[None]] = set()

    def describe(self) -> dict[str, str]:
        """Return the context as the API shows it."""
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    async def execute(self, code: str, env: dict[str, str], send: Send) -> None:
        """Run a cell. Cancelling this call interrupts the cell, or stops it from starting."""
        await self._turn.acquire()
        try:
            kernel = await self._live_kernel()
        except BaseException:
            self._turn.release()
            raise
        cell = asyncio.create_task(self._run(kernel, code, env, send))
        try:
            await asyncio.shield(cell)
        except asyncio.CancelledError:
            interrupter = asyncio.create_task(_interrupt(kernel, cell))
            self._interrupters.add(interrupter)
            interrupter.add_done_callback(self._interrupters.discard)
            raise

    async def restart(self) -> None:
        """Replace the kernel, which discards its state."""
        await self._end_kernel()
        async with self._turn:
            await self._live_kernel()

    async def close(self) -> None:
        """End the kernel permanently."""
        self._is_closed = True
        await self._end_kernel()

    async def _run(self, kernel: Kernel, code: str, env: dict[str, str], send: Send) -> None:
        try:
            await kernel.run(code, env, send)
        except KernelEndedError as error:
            await send(events.error("KernelEnded", f"{error} The context's state is lost."))
        finally:
            self._turn.release()

    async def _end_kernel(self) -> None:
        if kernel := self._kernel:
            await kernel.signal(signal.SIGKILL)  # A cell that is running must give up its turn.
        async with self._turn:
            if self._kernel is kernel or self._is_closed:
                await self._discard_kernel()

    async def _live_kernel(self) -> Kernel:
        if self._is_closed:
            raise KernelEndedError(f"Context {self.id} was removed.")
        if self._kernel is None or not await self._kernel.is_alive():
            await self._discard_kernel()
            self._kernel = LANGUAGES[self.language]()
            try:
                await self._kernel.start(self.cwd)
            except BaseException as error:
                await self._discard_kernel()
                if isinstance(error, OSError):
                    raise KernelEndedError(f"{self.language} did not start: {error}.") from error
                raise
        return self._kernel

    async def _discard_kernel(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel:
            await asyncio.shield(kernel.close())


async def _interrupt(kernel: Kernel, cell: asyncio.Task[None]) -> None:
    for number in [signal.SIGINT] * _INTERRUPTS + [signal.SIGKILL]:
        if cell.done():
            return
        await kernel.signal(number)
        await asyncio.wait([cell], timeout=_INTERRUPT_SECONDS)
