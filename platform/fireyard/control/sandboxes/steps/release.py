"""The steps of `release`, `stop` and `delete`, which all free the host's capacity."""

from fireyard.control.sandboxes.steps import volume_saves
from fireyard.control.sandboxes.steps.context import StepContext
from fireyard.store.lifecycle import transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


async def release_host(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Remove the VM and its disk from the host."""
    await context.workers.remove(sandbox)
    return await transitions.finish_release(context.database, sandbox)


async def stop_vm(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Save a failed sandbox's volumes and stop its VM, leaving the disk on the host."""
    await volume_saves.detach(context.database, context.workers, sandbox)
    await context.workers.stop(sandbox)
    return await transitions.finish_release(context.database, sandbox)


async def delete_vm(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Save a deleted sandbox's volumes, then remove its VM and disk."""
    await volume_saves.detach(context.database, context.workers, sandbox)
    return await release_host(context, sandbox)
