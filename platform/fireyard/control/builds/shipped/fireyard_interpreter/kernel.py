"""The interface that each language implements."""

from typing import Protocol

from .events import Send


class KernelEndedError(Exception):
    """The kernel's process has ended, or failed to start."""


class Kernel(Protocol):
    """A process that runs one cell at a time, and keeps its state between cells."""

    async def start(self, cwd: str) -> None:
        """Start the process in `cwd`."""

    async def is_alive(self) -> bool:
        """Return whether the process is running."""

    async def run(self, code: str, env: dict[str, str], send: Send) -> None:
        """Run a cell and send its events. `env` applies only to this cell."""

    async def signal(self, number: int) -> None:
        """Signal the process group, if any. Only this method may overlap another call."""

    async def close(self) -> None:
        """End the process, and release its resources."""
