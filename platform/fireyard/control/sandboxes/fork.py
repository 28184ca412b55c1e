"""Forking a sandbox: take one snapshot of the parent, and restore each child from it."""

import asyncio
from dataclasses import dataclass

import asyncpg

from fireyard.control.sandboxes.checks import require_alive
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.lookup import find_by_idempotency_key
from fireyard.control.sandboxes.save import begin_save
from fireyard.control.scheduling.rank import able_to_run, spread_children
from fireyard.control.scheduling.scheduler import Scheduler
from fireyard.model.errors import Code, ConflictError, UnavailableError
from fireyard.model.ids import derived_id
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.fleet import unmet_demand
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle import inserts, sandboxes
from fireyard.store.lifecycle.sandbox_rows import OperationDetail, SandboxRow
from fireyard.store.storage import snapshots


@dataclass(frozen=True)
class Forks:
    """Forks sandboxes."""

    database: Database
    executor: Executor
    scheduler: Scheduler

    async def fork(
        self, parent: SandboxRow, count: int, idempotency_key: str | None, key_id: str
    ) -> list[SandboxRow]:
        """Return `count` running children. If any child cannot start, none is kept."""
        request_fingerprint = derived_id("fork", parent.id, str(count))

        async def find_earlier() -> SandboxRow | None:
            return await find_by_idempotency_key(
                self.database, parent.project_id, idempotency_key, request_fingerprint
            )

        while not (first := await find_earlier()):
            if parent.operation:
                parent = await self.executor.wait_until_idle(parent)
                continue
            require_alive(parent)
            first = await self._begin(parent, count, idempotency_key, request_fingerprint, key_id)
            if first:
                break
            parent = await self.executor.get(parent.id)
        children = await sandboxes.list_children(self.database, first.id)
        if unstarted := next((child for child in children if child.state == State.CREATING), None):
            await asyncio.shield(self.executor.spawn(unstarted))
            children = await sandboxes.list_children(self.database, first.id)
        if all(child.state == State.DELETED for child in children):
            if await find_earlier():
                raise ConflictError(Code.SANDBOX_DELETED, "The fork's children were deleted.")
            detail = f"The fork of sandbox {parent.id} failed and was undone. Retry the fork."
            raise UnavailableError(Code.STORAGE_FAILED, detail)
        return children

    async def _begin(
        self,
        parent: SandboxRow,
        count: int,
        idempotency_key: str | None,
        request_fingerprint: str,
        key_id: str,
    ) -> SandboxRow | None:
        """Record the parent's save and the children's creates, and return the first child.

        Returns None if the parent has changed, or if a retry of this request got there first.
        """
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
