"""What a language provides: a process that runs one cell at a time, and keeps its state."""

from typing import Protocol

from .events import Send


class KernelEndedError(Exception):
    """Its process is gone, or never came up."""


class Kernel(Protocol):
    async def start(self, cwd: str) -> None: ...

    async def is_alive(self) -> bool: ...

    async def run(self, code: str, env: dict[str, str], send: Send) -> None:
        """`env` is for this cell alone."""

    async def signal(self, number: int) -> None:
        """To its process group, if it has one. This alone may be called during another call."""

    async def close(self) -> None: ...
