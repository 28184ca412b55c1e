"""Suspending a sandbox: store its memory and disk, then remove its VM.

This module records the `suspend` operation. `steps/save.py` then captures and uploads the
snapshot, and `steps/release.py` frees the host. If the snapshot fails, the VM continues to run.
"""

from dataclasses import dataclass

from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.save import begin_save
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import RESIDENT, OperationDetail, SandboxRow


@dataclass(frozen=True)
class Suspender:
    """Suspends sandboxes."""

    database: Database
    executor: Executor

    async def suspend(self, sandbox: SandboxRow) -> SandboxRow:
        """Return once the sandbox is suspended, with every byte stored and verified."""
        while not _is_suspended(sandbox):
            sandbox = await self.executor.wait_until_usable(sandbox)
            if sandbox.state in RESIDENT:
                sandbox = await self.executor.complete(sandbox, await self.begin(sandbox))
        return sandbox

    async def begin(
        self, sandbox: SandboxRow, only_if_idle: bool = False, is_forced: bool = False
    ) -> SandboxRow | None:
        """Record a suspend without running it. Return None if the sandbox has changed."""
        detail = OperationDetail(is_forced=is_forced)
        return await begin_save(self.database, sandbox, detail, "suspend", only_if_idle)


def _is_suspended(sandbox: SandboxRow) -> bool:
    # A pending `release` only removes the VM, so the caller need not wait for it.
    return sandbox.state == State.SUSPENDED and sandbox.operation in (None, "release")
