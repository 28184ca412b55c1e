"""Running the operation that a sandbox's row records, as `state_machine.py` defines it.

Running an operation twice, or on two replicas at once, is safe. So recovery from a crash is only a
controller that spawns every operation that has been recorded for too long.
"""

import asyncio
import logging
from contextlib import suppress

from fireyard.control.runtime.metrics import observed
from fireyard.control.sandboxes.checks import deleted_error, require_alive
from fireyard.control.sandboxes.state_machine import OPERATIONS
from fireyard.control.sandboxes.steps import group
from fireyard.control.sandboxes.steps.context import StepContext
from fireyard.control.workers.liveness import HostSilentError
from fireyard.model.errors import Code, ConflictError, FireyardError, UnavailableError
from fireyard.model.sandboxes import State
from fireyard.serving import logs
from fireyard.serving.retry import retry
from fireyard.store.lifecycle import events, sandboxes, transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

log = logging.getLogger(__name__)

OUTAGES = (Code.HOST_UNREACHABLE, Code.DATABASE_UNAVAILABLE)


class Executor:
    """Runs, awaits and undoes recorded operations. Its callers have already checked access."""

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._database = context.database

    async def get(self, sandbox_id: str) -> SandboxRow:
        """Return the sandbox's current row, or raise if the sandbox is deleted."""
        sandbox = await sandboxes.find(self._database, sandbox_id)
        if sandbox is None or sandbox.state == State.DELETED:
            raise deleted_error(sandbox_id)
        return sandbox

    def spawn(self, sandbox: SandboxRow) -> asyncio.Task[SandboxRow | None]:
        """Make one attempt at the recorded operation, in a background task.

        The task returns the new row, or None if another request or replica changed the row first.
        """
        start_once = self._context.background.start_once
        if sandbox.operation == "create" and sandbox.fork_id:
            return start_once(("group", sandbox.fork_id), observed(sandbox, self._run_group))
        return start_once(("run", sandbox.id, sandbox.sequence), observed(sandbox, self._run))

    async def await_operation(self, sandbox: SandboxRow) -> SandboxRow | None:
        """Run the recorded operation through short outages. Raise its error if it is undone."""
        is_retry = False

        async def attempt() -> SandboxRow | None:
            nonlocal sandbox, is_retry
            if is_retry:
                with suppress(UnavailableError):  # The worker may be back at another address.
                    latest = await sandboxes.find(self._database, sandbox.id)
                    if latest is None or latest.sequence != sandbox.sequence:
                        return None
                    sandbox = latest
            is_retry = True
            return await asyncio.shield(self.spawn(sandbox))

        timeout = self._context.settings.worker_outage_seconds
        return await retry(attempt, when=is_short_outage, timeout=timeout)

    async def complete(self, sandbox: SandboxRow, recorded: SandboxRow | None) -> SandboxRow:
        """Await an operation that the caller has tried to record, and return the current row.

        `recorded` is None if another request changed the sandbox first.
        """
        done = recorded and await self.await_operation(recorded)
        return done or await self.get(sandbox.id)

    async def wait_until_idle(self, sandbox: SandboxRow) -> SandboxRow:
        """Wait until the sandbox has no operation, whether that operation succeeds or is undone."""
        while sandbox.operation:
            try:
                await self.await_operation(sandbox)
            except FireyardError:
                if (await self.get(sandbox.id)).sequence == sandbox.sequence:
                    raise
            sandbox = await self.get(sandbox.id)
        return sandbox

    async def wait_until_usable(self, sandbox: SandboxRow) -> SandboxRow:
        """Wait until the sandbox has no operation. Raise if it has failed or is deleted."""
        require_alive(sandbox)
        require_alive(sandbox := await self.wait_until_idle(sandbox))
        return sandbox

    async def fail(self, sandbox: SandboxRow, reason: str) -> None:
        """Mark the sandbox failed because its VM has died, and clean up in the background."""
        if failed := await transitions.fail(self._database, sandbox, reason):
            extra = logs.about(sandbox.id)
            log.warning("sandbox %s failed: %r", sandbox.id, failed.reason, extra=extra)
            self.spawn(failed)

    async def _run(self, sandbox: SandboxRow) -> SandboxRow | None:
        if sandbox.operation is None:
            return sandbox
        spec = OPERATIONS[sandbox.operation]
        try:
            done = await spec.run(self._context, sandbox)
        except FireyardError as error:
            if spec.undo is None or _must_be_retried(sandbox, error):
                raise
            # A VM that dies while resuming costs nothing, because the snapshot is still there.
            if error.code == Code.SANDBOX_FAILED and sandbox.operation != "resume":
                await self.fail(sandbox, error.detail)
                return None
            if not (undone := await spec.undo(self._context, sandbox)):
                return None
            await self._report_undo(sandbox, error)
            await self._follow_up(undone)
            if error.code == Code.SANDBOX_FAILED:
                detail = f"Sandbox {sandbox.id} is still {sandbox.state}. {error.detail}"
                raise ConflictError(Code.RESTORE_FAILED, detail) from error
            raise
        return done and await self._follow_up(done)

    async def _run_group(self, member: SandboxRow) -> SandboxRow | None:
        outcome = await group.start_group(self._context, str(member.fork_id), self.await_operation)
        await asyncio.gather(*map(self._follow_up, outcome.unfinished))
        if outcome.error:
            raise outcome.error
        return None

    async def _report_undo(self, sandbox: SandboxRow, error: FireyardError) -> None:
        log.warning("%s of sandbox %s was undone: %r", sandbox.operation, sandbox.id, error.detail)
        detail = f"A {sandbox.operation} failed. {error.detail}"
        await events.add(self._database, sandbox.id, "undone", detail)

    async def _follow_up(self, sandbox: SandboxRow) -> SandboxRow:
        """Run the next recorded operation, or send egress settings that changed meanwhile.

        Errors are ignored, because the row records what is left and a controller retries it.
        """
        with suppress(FireyardError):
            if sandbox.operation:
                return await asyncio.shield(self.spawn(sandbox)) or sandbox
            if sandbox.is_egress_behind:
                return await self._context.egress.enforce(sandbox)
        return sandbox


def _must_be_retried(sandbox: SandboxRow, error: FireyardError) -> bool:
    """Return whether the worker may have done the work, so that undoing would be unsafe."""
    if sandbox.operation == "create":  # A new sandbox has no data to lose.
        return error.code == Code.DATABASE_UNAVAILABLE
    return error.code in OUTAGES


def is_short_outage(error: Exception) -> bool:
    """Return whether the error may come from a restart of a worker or of the database."""
    is_outage = isinstance(error, UnavailableError) and error.code in OUTAGES
    return is_outage and not isinstance(error, HostSilentError)
