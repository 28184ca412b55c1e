"""The steps of `pause` and `unpause`."""

import asyncio
from contextlib import suppress

from fireyard.control.sandboxes.steps.context import StepContext
from fireyard.model.errors import UnavailableError
from fireyard.store.lifecycle import transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


async def pause_vm(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Stop the VM's CPUs, and mark the sandbox paused."""
    await context.workers.pause(sandbox)
    return await transitions.finish_pause(context.database, sandbox)


async def unpause_vm(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Restart the VM's CPUs, and mark the sandbox running."""
    if sandbox.is_egress_behind:  # The guest's first connection should meet the current policy.
        with suppress(UnavailableError):
            await asyncio.shield(context.egress.push(sandbox))
    await context.workers.unpause(sandbox)
    return await transitions.finish_unpause(context.database, sandbox)
