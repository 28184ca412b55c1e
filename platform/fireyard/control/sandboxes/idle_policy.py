"""What is due for a sandbox, by its idle policy, lifetime and timeout.

These functions are pure. `fireyard.control.controllers.idle` reads the facts and takes the actions.
"""

import math
from typing import Literal

from fireyard.model.sandboxes import DEFAULT_SUSPEND_SECONDS, State
from fireyard.store.lifecycle.activity import IdleFacts
from fireyard.store.lifecycle.sandbox_rows import RESIDENT, SandboxRow

IdleAction = Literal["expire", "delete", "time_out", "suspend", "pause"]
"""`expire` deletes at the end of a lifetime, and `time_out` suspends at a timeout."""


def due_action(sandbox: IdleFacts, outage_grace_seconds: float) -> IdleAction | None:
    """Return the most drastic action that is due, if any.

    An outage may have hidden activity, or the extension of a lifetime. So idle time counts only
    from the end of the last outage, and nothing expires for `outage_grace_seconds` after it.

    A new timer also needs a term in the query `activity.list_candidates`.
    """
    since_outage = sandbox.seconds_since_outage
    if since_outage is None:
        since_outage = math.inf
    idle_seconds = min(sandbox.idle_seconds, since_outage)
    may_delete = sandbox.state != State.DELETED and not sandbox.is_quarantined

    if may_delete and sandbox.has_expired and since_outage >= outage_grace_seconds:
        return "expire"
    if sandbox.operation:
        return None
    if may_delete and _exceeds(idle_seconds, sandbox.idle.delete_after):
        return "delete"
    if sandbox.state not in RESIDENT or sandbox.host_is_lost:
        return None

    is_running = sandbox.state == State.RUNNING
    if sandbox.has_timed_out and sandbox.may_save:
        return "time_out"
    if sandbox.has_timed_out and is_running:
        return "pause"  # The sandbox cannot be saved yet, but must not run past its timeout.
    if sandbox.may_save and _exceeds(idle_seconds, sandbox.idle.suspend_after):
        return "suspend"
    if is_running and _exceeds(idle_seconds, sandbox.idle.pause_after):
        return "pause"
    return None


def yields_to_keep_awake(sandbox: SandboxRow, action: IdleAction) -> bool:
    """Return whether to ask the guest first if a `keep_awake` command is running."""
    is_idle_stage = action in ("delete", "suspend", "pause")
    return is_idle_stage and sandbox.may_keep_awake and sandbox.state == State.RUNNING


def yields_to_busy_guest(sandbox: SandboxRow, action: IdleAction) -> bool:
    """Return whether to ask the guest first if it is computing.

    An owner who chose a shorter `suspend_after` than the default gets exactly that.
    """
    is_long_stage = (sandbox.idle.suspend_after or 0) >= DEFAULT_SUSPEND_SECONDS
    return action == "suspend" and is_long_stage and sandbox.state == State.RUNNING


def needs_flush(sandbox: SandboxRow, action: IdleAction) -> bool:
    """Return whether the guest must flush its disk first, because its memory will be discarded."""
    return (
        action == "time_out" and sandbox.timeout_policy is not None and sandbox.timeout_policy.boots
    )


def _exceeds(seconds: float, limit: int | None) -> bool:
    return limit is not None and seconds > limit
