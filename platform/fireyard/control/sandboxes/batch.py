"""Creating a batch: identical sandboxes, with one check of the quota and one call to each host."""

import asyncio
from dataclasses import dataclass

from fireyard.control.egress.enforcement import Egress
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.lookup import find_by_idempotency_key
from fireyard.control.sandboxes.requests import describe_create
from fireyard.control.sandboxes.sources import Sources
from fireyard.control.scheduling.rank import no_capacity_error
from fireyard.control.scheduling.scheduler import Scheduler
from fireyard.model.errors import Code, ConflictError, InvalidRequestError
from fireyard.model.fields import fingerprint
from fireyard.model.sandboxes import CreateBatch, State
from fireyard.store.database import Database
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle import groups, inserts
from fireyard.store.lifecycle.inserts import SandboxSource
from fireyard.store.lifecycle.sandbox_rows import ListedSandbox, SandboxRow
from fireyard.store.tenancy.keys import Caller


@dataclass(frozen=True)
class Batches:
    """Creates batches. A batch takes no VMs from warm pools."""

    database: Database
    executor: Executor
    scheduler: Scheduler
    egress: Egress
    sources: Sources

    async def create(
        self,
        caller: Caller,
        request: CreateBatch,
        idempotency_key: str | None,
        source: SandboxSource | None = None,
    ) -> SandboxRow:
        """Start every sandbox of the batch, or none. Return the first, for `list_created`."""
        if request.count > 1 and not all(mount.read_only for mount in request.volumes):
            detail = "volumes: a volume can have only one writer. Mount the volumes read-only."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "volumes")

        async def find_earlier() -> SandboxRow | None:
            return await find_by_idempotency_key(
                self.database, caller.project_id, idempotency_key, fingerprint(request)
            )

        async def place_and_start(hosts: list[HostRow]) -> SandboxRow | None:
            first = await inserts.place_batch(self.database, new, hosts)
            return first and await self._await_started(first)

        if not (first := await find_earlier()):
            source = source or await self.sources.for_create(caller, request)
            new = await describe_create(
                self.database, self.egress, caller, request, source, idempotency_key
            )
            if first := await self.scheduler.place_batch(new, request.count, place_and_start):
                return first
            if not (first := await find_earlier()):
                raise no_capacity_error("Another request has the same Idempotency-Key.")
        return await self._await_started(first)

    async def list_created(self, first: SandboxRow) -> list[ListedSandbox]:
        """Return the sandboxes of a batch that has started."""
        members = await groups.list_infos(self.database, first.id)
        if all(member.state == State.DELETED for member in members):
            detail = "The batch's sandboxes were deleted. Send a new request to create more."
            raise ConflictError(Code.SANDBOX_DELETED, detail)
        return members

    async def _await_started(self, first: SandboxRow) -> SandboxRow:
        if unstarted := await groups.find_unstarted(self.database, first.id):
            await asyncio.shield(self.executor.spawn(unstarted))
        return first
