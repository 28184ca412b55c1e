"""Timeouts that suspend a sandbox, and restart when the sandbox runs again.

A sandbox with such a timeout is due to be suspended at `suspends_at`, and deleted at `expires_at`.
The column `e2b` holds its `TimeoutPolicy`, among other settings. That column and the policy's
fields are stored, and keep the names of the API that introduced them.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import SandboxRow, TimeoutPolicy


@dataclass(frozen=True)
class Deadlines:
    """Seconds from now until a sandbox is suspended and deleted. None means never."""

    suspend_after: int | None
    delete_after: int | None


def deadlines_after_restart(policy: TimeoutPolicy) -> Deadlines:
    """Return the deadlines of a sandbox that runs again after its timeout has passed."""
    if not policy.pauses:
        return Deadlines(None, policy.timeout)
    if policy.timeout is None or policy.paused_retention is None:
        return Deadlines(policy.timeout, None)
    return Deadlines(policy.timeout, policy.timeout + policy.paused_retention)


@asynccontextmanager
async def restarting(database: Database, sandbox: SandboxRow) -> AsyncIterator[Database]:
    """Restart a timeout that has passed, atomically with the block that makes the sandbox run.

    Yields the database that the block must use. Nothing is restarted if the sandbox already runs,
    or has changed since the row was read. A sandbox with no timeout costs no statement.
    """
    if sandbox.timeout_policy is None:
        yield database
        return
    async with database.transaction() as transaction:
        await _restart_if_passed(transaction, sandbox)
        yield transaction


async def _restart_if_passed(transaction: Database, sandbox: SandboxRow) -> None:
    # The policy and the deadlines change without `sequence`, so they are read again under a lock.
    stored = await transaction.value(
        """SELECT CASE WHEN state <> 'running' AND suspends_at <= now() THEN e2b END
        FROM sandboxes WHERE id = :id AND sequence = :sequence FOR NO KEY UPDATE""",
        id=sandbox.id,
        sequence=sandbox.sequence,
    )
    if stored is None:
        return
    policy = TimeoutPolicy.model_validate(stored)
    deadlines = deadlines_after_restart(policy)
    await transaction.value(
        """UPDATE sandboxes SET suspends_at = now() + make_interval(secs => :suspend_after),
            expires_at = now() + make_interval(secs => :delete_after), e2b = e2b || :changes
        WHERE id = :id""",
        id=sandbox.id,
        suspend_after=deadlines.suspend_after,
        delete_after=deadlines.delete_after,
        changes={"boots": policy.boots_after_timeout},
    )
