"""The `create` step for the sandboxes of a fork or a batch: all of them start, or none does."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from fireyard.control.sandboxes.steps.context import StepContext
from fireyard.model.errors import Code, ConflictError, FireyardError, UnavailableError
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.lifecycle import groups, sandboxes, transitions
from fireyard.store.lifecycle.groups import Member
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


@dataclass(frozen=True)
class GroupOutcome:
    """The sandboxes that need more work, and the error if the creates were undone."""

    unfinished: list[SandboxRow]
    error: FireyardError | None = None


async def start_group(
    context: StepContext, group_id: str, await_operation: Callable[[SandboxRow], Awaitable[object]]
) -> GroupOutcome:
    """Start every sandbox of the group. A fork first waits for its parent's snapshot."""
    database = context.database
    # The sample is read first, so any change that the sample shows also shows in the members.
    if (sample := await groups.find_unstarted(database, group_id)) is None:
        return GroupOutcome([])
    members = await groups.list_members(database, group_id)
    unstarted = [member for member in members if member.state == State.CREATING]
    if unstarted and any(member.state == State.FAILED for member in members):
        lost = UnavailableError(Code.HOST_UNREACHABLE, "A sandbox's host was lost. Try again.")
        return await _undo(database, [it for it in members if it.state != State.DELETED], lost)
    try:
        parent = sample.parent and await sandboxes.find(database, sample.parent)
        if parent and sample.snapshot_id and parent.pending_snapshot_id == sample.snapshot_id:
            await await_operation(parent)
        await context.launcher.start_group(sample, unstarted)
    except FireyardError as error:
        if error.code == Code.DATABASE_UNAVAILABLE:
            raise
        return await _undo(database, unstarted, error)
    behind = await transitions.finish_group_start(database, unstarted, sample.egress_version)
    return GroupOutcome(behind)


async def _undo(database: Database, members: list[Member], error: FireyardError) -> GroupOutcome:
    if not (deleted := await transitions.undo_group_create(database, members)):
        return GroupOutcome([])  # Another replica has already finished or undone the creates.
    if error.code == Code.SANDBOX_FAILED:
        detail = f"One of the sandboxes failed, so none was created. {error.detail}"
        error = ConflictError(Code.RESTORE_FAILED, detail)
    return GroupOutcome(deleted, error)
