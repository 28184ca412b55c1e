"""Recovering every tenant's sandboxes after their host was fenced, or lost power."""

from dataclasses import dataclass

from fireyard.control.sandboxes.resume import Resumer
from fireyard.model.errors import Code, FireyardError
from fireyard.model.host_changes import RecoveredSandbox, RecoverHost
from fireyard.model.sandboxes import ResumeSandbox, State
from fireyard.serving.concurrency import for_each
from fireyard.store.database import Database
from fireyard.store.fleet import host_losses
from fireyard.store.fleet.host_losses import FailedOnHost
from fireyard.store.lifecycle import sandboxes

_AT_ONCE = 8


@dataclass(frozen=True)
class _Decision:
    outcome: str
    detail: str | None = None
    request: ResumeSandbox | None = None


def _decide(sandbox: FailedOnHost, from_disk: bool) -> _Decision:
    """Choose what to do. Going back to a save never discards a disk that has newer files."""
    if not sandbox.awaits_recovery:
        if sandbox.state == State.FAILED:
            return _Decision("left", f"The sandbox has failed again, on {sandbox.host}.")
        if sandbox.state == State.SUSPENDED and sandbox.last_outcome == "failed":
            return _Decision("recovered", request=ResumeSandbox())
        return _Decision("booted" if sandbox.last_outcome == "booted" else "recovered")
    if sandbox.quarantine:
        return _Decision("left", "The sandbox is in quarantine.")
    if sandbox.left_disk or sandbox.disk_snapshot_id or sandbox.operation == "stop":
        if from_disk:
            return _Decision("booted", request=ResumeSandbox(from_disk=True))
        return _Decision("has_disk", "Add --from-disk to boot the sandbox's disk.")
    if sandbox.saved_at is None:
        return _Decision("lost", "The sandbox was never saved.")
    if sandbox.was_fenced:
        return _Decision("recovered", request=ResumeSandbox(recover=True))
    return _Decision("left", "The sandbox had already failed, so its owner should decide.")


async def recover_host(
    database: Database, resumer: Resumer, host: str, request: RecoverHost
) -> list[RecoveredSandbox]:
    """Recover what can be recovered, and report on every sandbox. Safe to repeat."""
    failed = await host_losses.list_failed(database, host)
    reports: dict[str, RecoveredSandbox] = {}

    async def recover(sandbox: FailedOnHost) -> None:
        decision, state = _decide(sandbox, request.from_disk), sandbox.state
        if decision.request and not request.dry_run:
            try:
                state = (await resumer.resume(sandbox, decision.request)).state
            except FireyardError as error:
                state = (await sandboxes.find(database, sandbox.id) or sandbox).state
                # A sandbox that has gone back to its save, but found no room, resumes on next use.
                is_waiting = state == State.SUSPENDED and error.code == Code.NO_CAPACITY
                decision = _Decision("recovered" if is_waiting else "failed", error.detail)
            if state != State.FAILED:
                await host_losses.note_outcome(database, host, sandbox, decision.outcome)
        reports[sandbox.id] = RecoveredSandbox(
            sandbox=sandbox.id,
            organisation=sandbox.organisation,
            project=sandbox.project,
            outcome=decision.outcome,
            state=state,
            saved_at=sandbox.saved_before_failure,
            lost_seconds=sandbox.lost_seconds,
            volume_loss=sandbox.volume_loss_at_failure,
            detail=decision.detail,
        )

    await for_each(failed, recover, _AT_ONCE)
    return [reports[sandbox.id] for sandbox in failed]
