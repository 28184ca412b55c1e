"""Checks that a sandbox is usable, with the errors that users see when it is not."""

from fireyard.model.builds import BUILD_LABEL
from fireyard.model.errors import Code, ConflictError, ForbiddenError, NotFoundError
from fireyard.model.sandboxes import State
from fireyard.store.lifecycle.sandbox_rows import SandboxRow, quarantined_error


def deleted_error(sandbox_id: str) -> NotFoundError:
    """Return the error for a request to a deleted sandbox."""
    return NotFoundError(Code.SANDBOX_NOT_FOUND, f"Sandbox {sandbox_id} was deleted.")


def failed_error(sandbox: SandboxRow, what_happened: str = "failed") -> ConflictError:
    """Return the error for a request to a failed sandbox, with the commands that recover it."""
    resume = f"fireyard sandbox resume {sandbox.id}"
    sentences = [f"Sandbox {sandbox.id} {what_happened}.", sandbox.reason]
    is_kept = BUILD_LABEL not in sandbox.metadata  # A build deletes its own failed sandboxes.
    if is_kept and (sandbox.left_disk or sandbox.disk_snapshot_id or sandbox.operation == "stop"):
        sentences.append(f"Run `{resume} --from-disk` to boot its disk as it was left.")
    if is_kept and sandbox.saved_at:
        sentences.append(
            f"Run `{resume} --recover` to go back to {sandbox.saved_at:%F %T} UTC and lose later "
            "changes."
        )
    return ConflictError(Code.SANDBOX_FAILED, " ".join(filter(None, sentences)))


def require_alive(sandbox: SandboxRow) -> None:
    """Raise if the sandbox is deleted or has failed."""
    if sandbox.state == State.DELETED:
        raise deleted_error(sandbox.id)
    if sandbox.state == State.FAILED:
        raise failed_error(sandbox)


def require_not_quarantined(sandbox: SandboxRow) -> None:
    """Raise if the sandbox is in quarantine."""
    if sandbox.quarantine:
        raise quarantined_error(sandbox.id)


def require_not_locked_out(sandbox: SandboxRow) -> None:
    """Raise if the sandbox's organisation is suspended. A port's visitors can read this error."""
    if sandbox.is_locked_out:
        detail = f"An operator has suspended the organisation that owns sandbox {sandbox.id}."
        raise ForbiddenError(Code.ORGANISATION_SUSPENDED, detail)


def require_no_volume_loss(sandbox: SandboxRow) -> None:
    """Raise if the volumes that the sandbox writes may lack its latest writes."""
    if sandbox.volume_loss:
        if sandbox.state == State.DELETED:
            detail = f"Sandbox {sandbox.id} is deleted, but its volumes may lack its last writes."
        else:
            detail = f"The volumes of sandbox {sandbox.id} may lack its last writes."
        raise ConflictError(Code.VOLUME_DATA_LOST, f"{detail} {sandbox.volume_loss}")
