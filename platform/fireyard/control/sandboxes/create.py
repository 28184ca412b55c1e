"""Creating a sandbox: claim a pooled VM if there is one, or else start a new VM."""

import asyncio
import time
from dataclasses import dataclass

from fireyard.control.egress.enforcement import Egress
from fireyard.control.runtime.admission import note_sandbox
from fireyard.control.runtime.metrics import CREATE_SECONDS, is_our_fault
from fireyard.control.sandboxes.checks import require_alive
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.history import History
from fireyard.control.sandboxes.lookup import find_by_idempotency_key
from fireyard.control.sandboxes.pool_claims import PoolClaims
from fireyard.control.sandboxes.requests import describe_create
from fireyard.control.sandboxes.slow_creates import record_if_slow
from fireyard.control.sandboxes.sources import Sources
from fireyard.control.scheduling.rank import no_capacity_error
from fireyard.control.scheduling.scheduler import Scheduler
from fireyard.model.errors import (
    Code,
    ConflictError,
    FireyardError,
    ForbiddenError,
    NotFoundError,
    UnavailableError,
)
from fireyard.model.fields import fingerprint
from fireyard.model.hosts import HostInfo
from fireyard.model.sandboxes import CreateSandbox, State
from fireyard.serving import phases
from fireyard.store.database import Database
from fireyard.store.fleet import pooled_vms
from fireyard.store.lifecycle import inserts, sandboxes, transitions
from fireyard.store.lifecycle.inserts import NewSandbox, SandboxSource
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller

_POOLED_VMS_TRIED = 2


@dataclass(frozen=True)
class Creator:
    """Creates sandboxes."""

    database: Database
    executor: Executor
    scheduler: Scheduler
    egress: Egress
    pools: PoolClaims
    sources: Sources
    history: History

    async def create(
        self,
        caller: Caller,
        request: CreateSandbox,
        idempotency_key: str | None,
        source: SandboxSource | None = None,
    ) -> SandboxRow:
        """Return a running sandbox. `source` overrides the request's template or checkpoint."""
        if request.image and not source:  # A conversion does not count against the objectives.
            if earlier := await self._find_earlier(caller, request, idempotency_key):
                return earlier  # A retry must not depend on the registry.
            source = await self.sources.for_create(caller, request)
        started = time.monotonic()
        try:
            sandbox = await self._create_or_find(caller, request, idempotency_key, source)
        except Exception as error:
            will_wait = request.wait and getattr(error, "code", None) == Code.NO_CAPACITY
            if is_our_fault(getattr(error, "status", 500)) and not will_wait:
                CREATE_SECONDS.labels("failed").observe(time.monotonic() - started)
            raise
        note_sandbox(sandbox.id)
        if sandbox.history:
            self.history.save_soon(sandbox.id)
        CREATE_SECONDS.labels(sandbox.source).observe(time.monotonic() - started)
        return sandbox

    async def create_on(self, new: NewSandbox, host: HostInfo) -> SandboxRow | None:
        """Start a new VM on the given host. Return None if the idempotency key is taken."""
        placed = await inserts.place(self.database, new, host)
        phases.end("placement")
        try:
            return placed and await self._await_running(placed)
        except FireyardError:
            phases.end("failed_attempts")
            raise

    async def _create_or_find(
        self,
        caller: Caller,
        request: CreateSandbox,
        idempotency_key: str | None,
        source: SandboxSource | None,
    ) -> SandboxRow:
        stopwatch = phases.start()
        try:
            source = source or await self.sources.for_create(caller, request)
            new = await describe_create(
                self.database, self.egress, caller, request, source, idempotency_key
            )
            phases.end("checks")
            if sandbox := await self._claim_or_start(new):
                phases.end("database")
                await record_if_slow(self.database, new, sandbox, stopwatch)
                return sandbox
            failure: Exception = no_capacity_error("Another request has the same Idempotency-Key.")
        except (ForbiddenError, NotFoundError, UnavailableError) as error:
            failure = error  # If this is a retry, the first try may have succeeded.
        if earlier := await self._find_earlier(caller, request, idempotency_key):
            return earlier
        raise failure

    async def _find_earlier(
        self, caller: Caller, request: CreateSandbox, idempotency_key: str | None
    ) -> SandboxRow | None:
        earlier = await find_by_idempotency_key(
            self.database, caller.project_id, idempotency_key, fingerprint(request)
        )
        return earlier and await self._await_running(earlier)

    async def _claim_or_start(self, new: NewSandbox) -> SandboxRow | None:
        """Return None if the idempotency key is taken."""
        sandbox, failed_hosts = None, set[str]()
        can_use_pool = not new.volumes  # A volume is a drive, which must be attached at start.
        for _ in range(_POOLED_VMS_TRIED if can_use_pool else 0):
            claimed = await self.pools.claim(new)
            if claimed is None or (sandbox := await self._keep_if_alive(claimed)):
                break
            failed_hosts.add(claimed.host)
        phases.end("pool")
        sandbox = sandbox or await self.scheduler.place_new(
            new, lambda host: self.create_on(new, host), try_last=failed_hosts
        )
        if sandbox and can_use_pool:
            self.pools.count(new, is_hit=sandbox.source == "pool")
        return sandbox

    async def _keep_if_alive(self, claimed: SandboxRow) -> SandboxRow | None:
        """Confirm that a claimed VM runs. If the VM is dead or unreachable, undo the claim."""
        try:
            if claimed.operation is None:  # Otherwise the pending operation is the confirmation.
                claimed = await self.pools.confirm(claimed)
            return await self._await_running(claimed)
        except (ConflictError, UnavailableError) as error:
            if error.code in (Code.DATABASE_UNAVAILABLE, Code.SANDBOX_DELETED):
                raise
            if error.code == Code.HOST_UNREACHABLE:  # The host's other pooled VMs would fail too.
                await pooled_vms.dismiss_all_on(self.database, claimed.host)
        # The executor has already undone a `create` operation that returned an error.
        while (
            row := await sandboxes.find(self.database, claimed.id)
        ) and row.state != State.DELETED:
            if undone := await transitions.undo_create(self.database, row):
                self.executor.spawn(undone)
        return None

    async def _await_running(self, sandbox: SandboxRow) -> SandboxRow:
        latest: SandboxRow | None = sandbox
        if sandbox.state == State.CREATING or sandbox.operation == "unpause":
            latest = await asyncio.shield(self.executor.spawn(sandbox))
            latest = latest or await sandboxes.find(self.database, sandbox.id)
        elif sandbox.is_egress_behind:
            self.egress.push(sandbox)  # The first call to the guest waits for this push.
        if latest is None or latest.state == State.DELETED:
            raise ConflictError(Code.SANDBOX_DELETED, f"Sandbox {sandbox.id} was deleted.")
        require_alive(latest)
        return latest
