"""Declaring that nothing runs on a host, so that its sandboxes may run elsewhere."""

from fireyard.model.hosts import Fenced
from fireyard.model.sandboxes import State
from fireyard.store import hosts, transitions
from fireyard.store.database import Database


async def fence(database: Database, host: str) -> Fenced:
    fenced = await transitions.fence(database, host, f"Its host, {host}, was lost.")
    await hosts.forget_unknown_vms(database, host)
    failed = [sandbox for sandbox in fenced if sandbox.state == State.FAILED]
    return Fenced(
        recoverable=[sandbox.id for sandbox in failed if sandbox.saved_at],
        never_saved=[sandbox.id for sandbox in failed if not sandbox.saved_at],
    )
