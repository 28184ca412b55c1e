"""Pausing and unpausing a sandbox. A paused VM keeps its memory on its host."""

from dataclasses import dataclass

from fireyard.control.sandboxes.executor import Executor
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.lifecycle import transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


@dataclass(frozen=True)
class Pauser:
    """Pauses and unpauses sandboxes."""

    database: Database
    executor: Executor

    async def pause(self, sandbox: SandboxRow) -> SandboxRow:
        """Pause a running sandbox. A suspended sandbox stays suspended."""
        while (sandbox := await self.executor.wait_until_usable(sandbox)).state == State.RUNNING:
            recorded = await transitions.begin(self.database, sandbox, "pause")
            sandbox = await self.executor.complete(sandbox, recorded)
        return sandbox

    async def unpause(self, sandbox: SandboxRow) -> SandboxRow:
        """Make one attempt to unpause a sandbox that has no operation, and return its row."""
        recorded = await transitions.begin(self.database, sandbox, "unpause")
        return await self.executor.complete(sandbox, recorded)
