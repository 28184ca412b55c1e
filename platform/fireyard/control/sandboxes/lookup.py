"""Finding a sandbox on behalf of a caller."""

from fireyard.control.runtime.admission import note_sandbox
from fireyard.control.sandboxes.checks import deleted_error
from fireyard.model.errors import Code, ConflictError, NotFoundError
from fireyard.model.ids import is_id
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.lifecycle import sandboxes
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller


async def find_sandbox(
    database: Database,
    caller: Caller,
    sandbox_id: str,
    or_deleted: bool = False,
    as_operator: bool = False,
) -> SandboxRow:
    """Return the sandbox if the caller may use it.

    With `as_operator`, an operator also finds other organisations' sandboxes. Pass it only for
    requests that give no access to a sandbox's contents.
    """
    sandbox = await sandboxes.find(database, sandbox_id) if is_id(sandbox_id) else None
    sees_all = as_operator and caller.is_operator
    if sandbox is None or not (sees_all or sandbox.is_visible_to(caller)):
        if sandbox and caller.is_operator:
            detail = (
                f"Sandbox {sandbox.id} belongs to organisation {sandbox.organisation}. "
                "This request needs one of that organisation's keys."
            )
        else:
            detail = f"There is no sandbox {sandbox_id[:64]!r}. Run `fireyard sandbox list`."
        raise NotFoundError(Code.SANDBOX_NOT_FOUND, detail)
    note_sandbox(sandbox.id)
    if sandbox.state == State.DELETED and not or_deleted:
        raise deleted_error(sandbox_id)
    return sandbox


async def find_by_idempotency_key(
    database: Database, project_id: str, idempotency_key: str | None, request_fingerprint: str
) -> SandboxRow | None:
    """Return the sandbox that an earlier try of this request made. Raise if the key is reused."""
    if idempotency_key is None:
        return None
    earlier = await sandboxes.find_by_idempotency_key(database, project_id, idempotency_key)
    if earlier and earlier.request_fingerprint != request_fingerprint:
        detail = "This Idempotency-Key was already used for a different sandbox. Send a new key."
        raise ConflictError(Code.IDEMPOTENCY_KEY_REUSED, detail, "Idempotency-Key")
    return earlier
