"""The step of `create` and `resume`."""

from fireyard.control.sandboxes.steps.context import StepContext
from fireyard.store.lifecycle import transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


async def start_vm(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Start the sandbox's VM on the host that its row names, and mark the sandbox running."""
    await context.launcher.start(sandbox)
    return await transitions.finish_start(context.database, sandbox)
