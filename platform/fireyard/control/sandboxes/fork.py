"""Forking: one snapshot of the parent, and a new sandbox restored from it for each child."""

import asyncio

import asyncpg

from fireyard.control.sandboxes.create import find_earlier
from fireyard.control.sandboxes.executor import Executor, require_alive
from fireyard.control.scheduling.rank import able_to_run, spread_children
from fireyard.control.settings import ControlSettings
from fireyard.model.errors import Code, ConflictError, UnavailableError
from fireyard.model.ids import derived_id
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.fleet import hosts, unmet_demand
from fireyard.store.lifecycle import inserts, sandboxes
from fireyard.store.lifecycle.sandbox_rows import OperationDetail, SandboxRow
from fireyard.store.storage import snapshots


class Forks:
    def __init__(self, database: Database, operations: Executor, settings: ControlSettings):
        self._database = database
        self._operations = operations
        self._settings = settings

    async def fork(
        self, parent: SandboxRow, count: int, idempotency_key: str | None
    ) -> list[SandboxRow]:
        database, fingerprint = self._database, derived_id("fork", parent.id, str(count))
        while not (
            first := await find_earlier(database, parent.project_id, idempotency_key, fingerprint)
        ):
            if parent.operation:
                parent = await self._operations.settled(parent)
                continue
            require_alive(parent)
            if first := await self._begin(parent, count, idempotency_key, fingerprint):
                break
            parent = await self._operations.get(parent.id)
        children = await sandboxes.list_children(database, first.id)
        if unborn := next((child for child in children if child.state == State.CREATING), None):
            await asyncio.shield(self._operations.finish(unborn))
            children = await sandboxes.list_children(database, first.id)
        if all(child.state == State.DELETED for child in children):
            if await find_earlier(database, parent.project_id, idempotency_key, fingerprint):
                raise ConflictError(Code.SANDBOX_DELETED, "The fork's children were deleted.")
            raise UnavailableError(Code.STORAGE_FAILED, "The fork was undone. Try again.")
        return children

    async def _begin(
        self, parent: SandboxRow, count: int, idempotency_key: str | None, fingerprint: str
    ) -> SandboxRow | None:
        """Returns the first child; or None if the parent has changed, or a repeat came first."""
        able = await self._able_hosts(parent)
        try:
            places = spread_children(able, parent.size, count, parent.host)
        except UnavailableError:
            await unmet_demand.record(
                self._database, parent.project_id, idempotency_key, parent.size, count
            )
            raise
        try:
            async with self._database.transaction() as together:
                snapshot_id = parent.snapshot_id
                if parent.state != State.SUSPENDED:
                    # It goes through the object store only if it must reach another host.
                    detail = OperationDetail(is_durable=set(places) != {parent.host})
                    if not (begun := await self._operations.begin_save(together, parent, detail)):
                        return None
                    snapshot_id = begun.pending_snapshot_id
                children = await inserts.place_children(
                    together, parent, str(snapshot_id), places, idempotency_key, fingerprint
                )
        except asyncpg.UniqueViolationError:
            return None
        return min(children, key=lambda child: child.id, default=None)

    async def _able_hosts(self, parent: SandboxRow) -> list[hosts.HostRow]:
        fleet = await hosts.list_all(self._database, self._settings.host_silence_seconds)
        if parent.state == State.SUSPENDED:
            source = await snapshots.find(self._database, parent.snapshot_id)
            return able_to_run(fleet, parent.size, source.traits if source else None)
        # Which of its host's versions the parent runs under is not known here, so all must load.
        (own,) = [host for host in fleet if host.name == parent.host]
        return [host for host in fleet if host.can_stand_in_for(own)]
