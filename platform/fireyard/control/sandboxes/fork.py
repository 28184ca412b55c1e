"""Forking a sandbox: take one snapshot of the parent, and restore each child from it."""

import asyncio
from dataclasses import dataclass

import asyncpg
from pydantic import TypeAdapter, ValidationError

from fireyard.control.sandboxes.checks import require_alive
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.lookup import find_by_idempotency_key
from fireyard.control.sandboxes.save import begin_save
from fireyard.control.scheduling.rank import able_to_run, spread_children
from fireyard.control.scheduling.scheduler import Scheduler
from fireyard.model.errors import Code, ConflictError, InvalidRequestError, UnavailableError
from fireyard.model.fields import Metadata, describe_invalid, fingerprint
from fireyard.model.ids import derived_id
from fireyard.model.sandboxes import ForkSandbox, State
from fireyard.store.database import Database
from fireyard.store.fleet import unmet_demand
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle import groups, inserts
from fireyard.store.lifecycle.sandbox_rows import OperationDetail, SandboxRow
from fireyard.store.storage import snapshots

_ALL_METADATA = TypeAdapter(list[Metadata])


@dataclass(frozen=True)
class Forks:
    """Forks sandboxes."""

    database: Database
    executor: Executor
    scheduler: Scheduler

    async def fork(
        self, parent: SandboxRow, request: ForkSandbox, idempotency_key: str | None, key_id: str
    ) -> list[SandboxRow]:
        """Return the running children. If any child cannot start, none is kept."""
        labels = [fingerprint(request)] if request.metadata else []
        request_fingerprint = derived_id("fork", parent.id, str(request.count), *labels)

        async def find_earlier() -> SandboxRow | None:
            return await find_by_idempotency_key(
                self.database, parent.project_id, idempotency_key, request_fingerprint
            )

        while not (first := await find_earlier()):
            if parent.operation:
                parent = await self.executor.wait_until_idle(parent)
                continue
            require_alive(parent)
            first = await self._begin(parent, request, idempotency_key, request_fingerprint, key_id)
            if first:
                break
            parent = await self.executor.get(parent.id)
        if unstarted := await groups.find_unstarted(self.database, first.id):
            await asyncio.shield(self.executor.spawn(unstarted))
        children = await groups.list_rows(self.database, first.id)
        if all(child.state == State.DELETED for child in children):
            if await find_earlier():
                raise ConflictError(Code.SANDBOX_DELETED, "The fork's children were deleted.")
            detail = f"The fork of sandbox {parent.id} failed and was undone. Retry the fork."
            raise UnavailableError(Code.STORAGE_FAILED, detail)
        return children

    async def _begin(
        self,
        parent: SandboxRow,
        request: ForkSandbox,
        idempotency_key: str | None,
        request_fingerprint: str,
        key_id: str,
    ) -> SandboxRow | None:
        """Record the parent's save and the children's creates, and return the first child.

        Returns None if the parent has changed, or if a retry of this request got there first.
        """
        metadata, count = _metadata_of_children(parent, request), request.count
        able = await self._compatible_hosts(parent)
        try:
            places = spread_children(able, parent.size, count, parent.host)
        except UnavailableError:
            await unmet_demand.record(
                self.database, parent.project_id, idempotency_key, parent.size, count
            )
            raise
        try:
            async with self.database.transaction() as transaction:
                snapshot_id = parent.snapshot_id
                if parent.state != State.SUSPENDED:
                    # The snapshot goes to the object store only if another host needs it.
                    detail = OperationDetail(is_durable=set(places) != {parent.host})
                    if not (recorded := await begin_save(transaction, parent, detail)):
                        return None
                    snapshot_id = recorded.pending_snapshot_id
                children = await inserts.place_children(
                    transaction,
                    parent,
                    str(snapshot_id),
                    places,
                    metadata,
                    idempotency_key,
                    request_fingerprint,
                    key_id,
                )
        except asyncpg.UniqueViolationError:
            return None
        return min(children, key=lambda child: child.id, default=None)

    async def _compatible_hosts(self, parent: SandboxRow) -> list[HostRow]:
        fleet = await self.scheduler.list_hosts()
        if parent.state == State.SUSPENDED:
            snapshot = await snapshots.find(self.database, parent.snapshot_id)
            return able_to_run(fleet, parent.size, snapshot.traits if snapshot else None)
        # The parent may run under any VMM version that its host has, so a host must load them all.
        (own,) = [host for host in fleet if host.name == parent.host]
        return [host for host in fleet if host.can_stand_in_for(own)]


def _metadata_of_children(parent: SandboxRow, request: ForkSandbox) -> list[dict[str, str]]:
    try:
        return _ALL_METADATA.validate_python(
            [parent.metadata | own for own in request.metadata_of_each]
        )
    except ValidationError as error:
        _, cause = describe_invalid(("metadata",), error.errors()[0]["msg"])
        detail = f"{cause} That includes the original's metadata."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "metadata") from None
