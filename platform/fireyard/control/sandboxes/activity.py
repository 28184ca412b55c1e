"""Noting that a sandbox is in use, often enough for its idle policy and no more."""

from fireyard.store.database import Database
from fireyard.store.lifecycle import activity
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_LONGEST_SECONDS = 10


def noting_interval(sandbox: SandboxRow) -> float:
    idle = sandbox.idle
    stages = filter(None, (idle.pause_after, idle.suspend_after, idle.delete_after))
    return min([_LONGEST_SECONDS, *(seconds / 5 for seconds in stages)])


async def note_activity(database: Database, sandbox: SandboxRow) -> SandboxRow:
    """No idle stage can begin after this, so the row that it returns shows any that has."""
    if sandbox.idle_seconds < noting_interval(sandbox):
        return sandbox
    return await activity.note(database, sandbox.id) or sandbox
