"""Recording that a sandbox is in use, as often as its idle policy needs and no more often."""

from fireyard.store.database import Database
from fireyard.store.lifecycle import activity
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_LONGEST_SECONDS = 10


def noting_interval(sandbox: SandboxRow) -> float:
    """Return the seconds between records of activity: at most a fifth of any idle stage."""
    idle = sandbox.idle
    stages = filter(None, (idle.pause_after, idle.suspend_after, idle.delete_after))
    return min([_LONGEST_SECONDS, *(seconds / 5 for seconds in stages)])


async def note_activity(database: Database, sandbox: SandboxRow) -> SandboxRow:
    """Record activity, unless that was done recently, and return the sandbox's row.

    No idle stage can begin right after this call, so the row shows any stage that has begun.
    """
    if sandbox.idle_seconds < noting_interval(sandbox):
        return sandbox
    return await activity.note(database, sandbox.id) or sandbox
