"""Forking a sandbox: restore each child from one new snapshot of the parent, or from a step."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import asyncpg
from pydantic import TypeAdapter, ValidationError

from fireyard.control.egress.policy_checks import PolicyChecks
from fireyard.control.sandboxes.checks import require_alive
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.history import History
from fireyard.control.sandboxes.lookup import find_by_idempotency_key
from fireyard.control.sandboxes.rewind import find_snapshot
from fireyard.control.sandboxes.save import begin_save
from fireyard.control.scheduling.rank import able_to_run, spread_children
from fireyard.control.scheduling.scheduler import Scheduler
from fireyard.model.errors import Code, ConflictError, InvalidRequestError, UnavailableError
from fireyard.model.fields import Metadata, describe_invalid, fingerprint
from fireyard.model.ids import derived_id
from fireyard.model.sandboxes import ForkSandbox, MachineSize, State
from fireyard.store.database import Database
from fireyard.store.fleet import unmet_demand
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle import groups, inserts
from fireyard.store.lifecycle.inserts import NewFork
from fireyard.store.lifecycle.sandbox_rows import OperationDetail, SandboxRow
from fireyard.store.storage import snapshots

_ALL_METADATA = TypeAdapter(list[Metadata])


@dataclass(frozen=True)
class Forks:
    """Forks sandboxes."""

    database: Database
    executor: Executor
    scheduler: Scheduler
    history: History
    checks: PolicyChecks

    async def fork(
        self, parent: SandboxRow, request: ForkSandbox, idempotency_key: str | None, key_id: str
    ) -> list[SandboxRow]:
        """Return the running children. If any child cannot start, none is kept."""
        if network := request.network:
            owners = (parent.project_id, parent.organisation_id)
            await self.checks.require_usable(network.policy, parent.network_ceiling, *owners)
        has_options = request.model_dump(exclude_defaults=True, exclude={"count"})
        options = [fingerprint(request)] if has_options else []
        request_fingerprint = derived_id("fork", parent.id, str(request.count), *options)

        async def find_earlier() -> SandboxRow | None:
            return await find_by_idempotency_key(
                self.database, parent.project_id, idempotency_key, request_fingerprint
            )

        while not (first := await find_earlier()):
            metadata = _metadata_of_children(parent, request)
            fork = NewFork(parent, request, metadata, idempotency_key, request_fingerprint, key_id)
            with suppress(asyncpg.UniqueViolationError):  # A retry of this request came first.
                if request.step is not None:
                    children = await self._begin_at_step(fork, request.step)
                elif not (children := await self._begin(fork)):
                    parent = await self.executor.wait_until_idle(await self.executor.get(parent.id))
                if first := min(children, key=lambda child: child.id, default=None):
                    break
        if unstarted := await groups.find_unstarted(self.database, first.id):
            await asyncio.shield(self.executor.spawn(unstarted))
        children = await groups.list_rows(self.database, first.id)
        if all(child.state == State.DELETED for child in children):
            if await find_earlier():
                raise ConflictError(Code.SANDBOX_DELETED, "The fork's children were deleted.")
            detail = f"The fork of sandbox {parent.id} failed and was undone. Retry the fork."
            raise UnavailableError(Code.STORAGE_FAILED, detail)
        return children

    async def _begin(self, fork: NewFork) -> list[SandboxRow]:
        """Record the parent's save and the children's creates. Do nothing if the parent is busy."""
        if (parent := fork.parent).operation:
            return []
        require_alive(parent)
        able = await self._compatible_hosts(parent)
        places = await self._choose_hosts(fork, able, parent.size, parent.host)
        async with self.database.transaction() as transaction:
            snapshot_id = parent.snapshot_id
            if parent.state != State.SUSPENDED:
                # The snapshot goes to the object store only if another host needs it.
                detail = OperationDetail(is_durable=set(places) != {parent.host})
                if not (recorded := await begin_save(transaction, parent, detail)):
                    return []
                snapshot_id = recorded.pending_snapshot_id
            return await inserts.place_children(transaction, fork, str(snapshot_id), places)

    async def _begin_at_step(self, fork: NewFork, number: int) -> list[SandboxRow]:
        """Record the children's creates from a stored step. The parent is not involved."""
        step = await self.history.require_stored(fork.parent, number, "step")
        snapshot = await find_snapshot(self.database, fork.parent, step.snapshot_id)
        size = step.settings.size
        able = able_to_run(await self.scheduler.list_hosts(), size, snapshot.traits)
        places = await self._choose_hosts(fork, able, size, snapshot.host)
        return await inserts.place_children(self.database, fork, snapshot.id, places, step.settings)

    async def _choose_hosts(
        self, fork: NewFork, able: list[HostRow], size: MachineSize, with_copy: str
    ) -> list[str]:
        try:
            return spread_children(able, size, fork.request.count, with_copy)
        except UnavailableError:
            project_id, key = fork.parent.project_id, fork.idempotency_key
            await unmet_demand.record(self.database, project_id, key, size, fork.request.count)
            raise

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
