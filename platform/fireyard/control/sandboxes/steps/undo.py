"""The steps that undo an operation after the worker has returned an error.

Each records a clean-up operation where one is needed, and the executor then runs it.
"""

from fireyard.control.sandboxes.steps.context import StepContext
from fireyard.model.sandboxes import State
from fireyard.store.lifecycle import transitions
from fireyard.store.lifecycle.sandbox_rows import Operation, SandboxRow


async def clear_operation(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Clear the operation. Nothing needs cleaning up."""
    return await _replace_operation(context, sandbox, None)


async def unpause_vm(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Unpause a running sandbox, whose VM the failed operation may have paused."""
    is_running = sandbox.state == State.RUNNING
    return await _replace_operation(context, sandbox, "unpause" if is_running else None)


async def release_host(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Remove what the failed resume left on the host. The snapshot is kept."""
    return await _replace_operation(context, sandbox, "release")


async def delete_sandbox(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Delete the new sandbox, and free its idempotency key for a retry."""
    return await transitions.undo_create(context.database, sandbox)


async def _replace_operation(
    context: StepContext, sandbox: SandboxRow, clean_up: Operation | None
) -> SandboxRow | None:
    backoff = context.settings.save_retry_seconds
    return await transitions.undo(context.database, sandbox, clean_up, backoff)
