"""The step of `move`.

The original VM stays paused until its copy has started on the other host. One SQL statement then
makes the copy the sandbox. Until that statement, undoing the move only unpauses the original.
"""

from fireyard.control.sandboxes.steps.context import StepContext
from fireyard.control.sandboxes.steps.save import capture, upload
from fireyard.model.errors import Code, ConflictError, FireyardError
from fireyard.model.snapshots import Restore
from fireyard.store.fleet import hosts
from fireyard.store.lifecycle import sandboxes, transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


async def move_vm(context: StepContext, sandbox: SandboxRow) -> SandboxRow | None:
    """Snapshot the VM, start a copy on `next_host`, switch to the copy, and remove the original."""
    captured = await capture(context, sandbox, stays_paused=True)
    if not (source := await upload(context, sandbox, captured)):
        raise ConflictError(Code.STALE_GENERATION, f"Sandbox {sandbox.id} is no longer moving.")
    while True:
        await _start_copy(context, sandbox, Restore(source=source, is_continuation=True))
        if moved := await transitions.finish_move(context.database, sandbox):
            # If this call fails, the reply to the host's next heartbeat removes the original.
            context.background.start(context.workers.remove(sandbox))
            return moved
        latest = await sandboxes.find(context.database, sandbox.id)
        if latest is None or latest.sequence != sandbox.sequence:
            return None
        sandbox = latest  # The egress settings have changed, and the copy needs the new settings.


async def _start_copy(context: StepContext, sandbox: SandboxRow, restore: Restore) -> None:
    """Report every fault of the new host as `restore_failed`, which undoes the move at once."""
    name, cause = str(sandbox.next_host), "The host has been terminated."
    if host := await hosts.find(context.database, context.settings.host_silence_seconds, name):
        try:
            return await context.launcher.start_copy(sandbox, host, restore)
        except FireyardError as error:
            if error.code == Code.DATABASE_UNAVAILABLE:
                raise
            cause = error.detail
    detail = f"Sandbox {sandbox.id} did not start on host {name}. {cause}"
    raise ConflictError(Code.RESTORE_FAILED, detail)
