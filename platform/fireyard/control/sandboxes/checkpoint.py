"""Checkpoints: named snapshots in the object store, which outlive their sandbox."""

from dataclasses import dataclass

from fireyard.control.runtime.idempotency import idempotent_id
from fireyard.control.sandboxes.checks import require_alive, require_not_quarantined
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.save import begin_save
from fireyard.model import limits
from fireyard.model.errors import Code, ConflictError, InvalidRequestError, NotFoundError
from fireyard.model.sandboxes import State
from fireyard.model.snapshots import PERIODIC_CHECKPOINT
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import OperationDetail, SandboxRow
from fireyard.store.storage import checkpoints
from fireyard.store.storage.checkpoints import CheckpointRow
from fireyard.store.tenancy.keys import Caller


@dataclass(frozen=True)
class Checkpoints:
    """Creates checkpoints."""

    database: Database
    executor: Executor

    async def create(
        self,
        sandbox: SandboxRow,
        name: str | None,
        idempotency_key: str | None,
        is_forced: bool = False,
    ) -> CheckpointRow:
        """Return a new, stored checkpoint. A forced checkpoint ignores quotas and quarantine."""
        if name == PERIODIC_CHECKPOINT:
            detail = f"name: {name!r} is reserved for `checkpoint_every`. Choose another name."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "name")
        checkpoint_id = idempotent_id(idempotency_key, sandbox.id, name or "")
        name = name or checkpoint_id
        saving = OperationDetail(
            checkpoint_id=checkpoint_id, checkpoint_name=name, is_forced=is_forced
        )
        while not (found := await checkpoints.find_in_sandbox(self.database, sandbox.id, name)):
            if sandbox.operation:
                sandbox = await self.executor.wait_until_idle(sandbox)
                continue
            require_alive(sandbox)
            if not is_forced:
                require_not_quarantined(sandbox)
                await self._require_below_limit(sandbox)
            if sandbox.state == State.SUSPENDED:
                await checkpoints.add(self.database, sandbox, checkpoint_id, name)
            elif recorded := await begin_save(self.database, sandbox, saving):
                await self.executor.await_operation(recorded)
            sandbox = await self.executor.get(sandbox.id)
        if found.id != checkpoint_id:
            detail = f"Sandbox {sandbox.id} already has a checkpoint named {name!r}."
            raise ConflictError(Code.ALREADY_EXISTS, detail, "name")
        return found

    async def _require_below_limit(self, sandbox: SandboxRow) -> None:
        limit = limits.CHECKPOINTS_PER_SANDBOX
        if await checkpoints.count_in_sandbox(self.database, sandbox.id) >= limit:
            detail = (
                f"Sandbox {sandbox.id} has {limit} checkpoints, the limit. "
                "Run `fireyard checkpoint delete` to remove one."
            )
            raise InvalidRequestError(Code.INVALID_REQUEST, detail)


async def find_checkpoint(
    database: Database, caller: Caller, id_or_name: str, prefer_sandbox: str | None = None
) -> CheckpointRow:
    """Return a checkpoint that the caller can see, looking first at `prefer_sandbox`'s own."""
    if prefer_sandbox and (
        own := await checkpoints.find_in_sandbox(database, prefer_sandbox, id_or_name)
    ):
        return own
    found = await checkpoints.find_candidates(database, caller, id_or_name)
    if not found:
        detail = f"There is no checkpoint {id_or_name!r}. Run `fireyard checkpoint list`."
        raise NotFoundError(Code.CHECKPOINT_NOT_FOUND, detail, "checkpoint")
    if len(found) > 1 and found[0].id != id_or_name:
        detail = (
            f"checkpoint: several sandboxes have a checkpoint named {id_or_name!r}. Use its id."
        )
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "checkpoint")
    return found[0]
