"""Named, durable points in a sandbox's life, which outlive it."""

from fireyard.control.sandboxes.executor import Executor, require_alive, require_not_quarantined
from fireyard.model import limits
from fireyard.model.errors import Code, ConflictError, InvalidRequestError, NotFoundError
from fireyard.model.ids import derived_id, new_id
from fireyard.model.sandboxes import State
from fireyard.model.snapshots import PERIODIC_CHECKPOINT
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import OperationDetail, SandboxRow
from fireyard.store.storage import checkpoints
from fireyard.store.storage.checkpoints import CheckpointRow
from fireyard.store.tenancy.keys import Caller


class Checkpoints:
    def __init__(self, database: Database, operations: Executor) -> None:
        self._database = database
        self._operations = operations

    async def create(
        self,
        sandbox: SandboxRow,
        name: str | None,
        idempotency_key: str | None,
        is_rescue: bool = False,
    ) -> CheckpointRow:
        """No quota or limit stands in the way of a rescue."""
        if name == PERIODIC_CHECKPOINT:
            detail = f"name: {name!r} is kept for the checkpoints that `checkpoint_every` makes."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "name")
        checkpoint_id = derived_id(sandbox.id, name or "", idempotency_key or new_id())
        name = name or checkpoint_id
        while not (found := await checkpoints.find_in_sandbox(self._database, sandbox.id, name)):
            if sandbox.operation:
                sandbox = await self._operations.settled(sandbox)
                continue
            require_alive(sandbox)
            if not is_rescue:
                require_not_quarantined(sandbox)
                await self._require_room(sandbox)
            if sandbox.state == State.SUSPENDED:
                await checkpoints.add(self._database, sandbox, checkpoint_id, name)
            elif begun := await self.begin(sandbox, checkpoint_id, name, is_rescue):
                await self._operations.see_through(begun)
            sandbox = await self._operations.get(sandbox.id)
        if found.id != checkpoint_id:
            detail = f"Sandbox {sandbox.id} already has a checkpoint named {name!r}."
            raise ConflictError(Code.ALREADY_EXISTS, detail, "name")
        return found

    async def begin(
        self, sandbox: SandboxRow, checkpoint_id: str, name: str, is_rescue: bool = False
    ) -> SandboxRow | None:
        detail = OperationDetail(checkpoint_id=checkpoint_id, checkpoint_name=name)
        async with self._database.transaction() as together:
            return await self._operations.begin_save(together, sandbox, detail, is_rescue=is_rescue)

    async def find(self, caller: Caller, id_or_name: str, near: str | None = None) -> CheckpointRow:
        """A name means first of all one of the sandbox `near`."""
        if near and (own := await checkpoints.find_in_sandbox(self._database, near, id_or_name)):
            return own
        found = await checkpoints.find_candidates(self._database, caller, id_or_name)
        if not found:
            detail = f"There is no checkpoint {id_or_name!r}."
            raise NotFoundError(Code.CHECKPOINT_NOT_FOUND, detail, "checkpoint")
        if len(found) > 1 and found[0].id != id_or_name:
            detail = f"checkpoint: several sandboxes have one named {id_or_name!r}. Give its id."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "checkpoint")
        return found[0]

    async def _require_room(self, sandbox: SandboxRow) -> None:
        most = limits.CHECKPOINTS_PER_SANDBOX
        if await checkpoints.count_in_sandbox(self._database, sandbox.id) >= most:
            detail = f"The sandbox has {most} checkpoints, the limit. Delete one first."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail)
