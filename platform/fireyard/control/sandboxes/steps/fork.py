"""The `create` step for the children of a fork: all of them start, or none does."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from fireyard.control.sandboxes.steps.context import StepContext
from fireyard.model.errors import Code, ConflictError, FireyardError, UnavailableError
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.lifecycle import sandboxes, transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


@dataclass(frozen=True)
class ForkOutcome:
    """The children whose rows changed, and the error if the fork was undone."""

    changed: list[SandboxRow]
    error: FireyardError | None = None


async def start_children(
    context: StepContext,
    child: SandboxRow,
    await_operation: Callable[[SandboxRow], Awaitable[object]],
) -> ForkOutcome:
    """Wait for the parent's snapshot, then start `child` and all of its siblings."""
    database = context.database
    siblings = await sandboxes.list_children(database, str(child.fork_id))
    unstarted = [sibling for sibling in siblings if sibling.state == State.CREATING]
    if unstarted and any(sibling.state == State.FAILED for sibling in siblings):
        lost = UnavailableError(Code.HOST_UNREACHABLE, "A child's host was lost. Retry the fork.")
        return await _undo(database, [s for s in siblings if s.state != State.DELETED], lost)
    try:
        parent = await sandboxes.find(database, str(child.parent))
        if parent and child.snapshot_id and parent.pending_snapshot_id == child.snapshot_id:
            await await_operation(parent)
        starts = map(context.launcher.start, unstarted)
        for failure in await asyncio.gather(*starts, return_exceptions=True):
            # A child that its owner has just deleted does not fail the whole fork.
            if failure and getattr(failure, "code", None) != Code.STALE_GENERATION:
                raise failure
    except FireyardError as error:
        if error.code == Code.DATABASE_UNAVAILABLE:
            raise
        return await _undo(database, unstarted, error)
    async with database.transaction() as transaction:
        started = [await transitions.finish_start(transaction, sibling) for sibling in unstarted]
    return ForkOutcome(list(filter(None, started)))


async def _undo(
    database: Database, children: list[SandboxRow], error: FireyardError
) -> ForkOutcome:
    async with database.transaction() as transaction:
        deleted = [await transitions.undo_create(transaction, child) for child in children]
    if not any(deleted):  # Another replica has already finished or undone the fork.
        return ForkOutcome([])
    if error.code == Code.SANDBOX_FAILED:
        error = ConflictError(Code.RESTORE_FAILED, f"A child of the fork failed. {error.detail}")
    return ForkOutcome(list(filter(None, deleted)), error)
