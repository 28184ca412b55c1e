"""Creating, finding, changing and deleting sandboxes."""

import asyncio
import time

from fireyard.control.egress.enforcement import Egress, require_within
from fireyard.control.runtime.metrics import CREATE_SECONDS, is_our_fault
from fireyard.control.sandboxes.executor import Executor, deleted_error, require_alive
from fireyard.control.sandboxes.pool_claims import PoolClaims
from fireyard.control.sandboxes.sources import Sources
from fireyard.control.sandboxes.steps.volume_saves import require_no_loss
from fireyard.control.sandboxes.volumes import Volumes
from fireyard.control.scheduling.rank import (
    able_to_run,
    no_capacity_error,
    rank_hosts,
    shortlist,
    why_none_has_room,
    without_reserved,
)
from fireyard.control.scheduling.ranking_cache import RankingCache
from fireyard.control.settings import ControlSettings
from fireyard.model.errors import (
    Code,
    ConflictError,
    FireyardError,
    ForbiddenError,
    NotFoundError,
    UnavailableError,
)
from fireyard.model.fields import fingerprint
from fireyard.model.hosts import HostInfo, base_shape
from fireyard.model.ids import is_id
from fireyard.model.network import NetworkPolicy
from fireyard.model.sandboxes import CreateSandbox, State, UpdateSandbox
from fireyard.serving import logs
from fireyard.store.database import Database
from fireyard.store.fleet import hosts, pooled_vms, unmet_demand
from fireyard.store.lifecycle import inserts, sandboxes, transitions
from fireyard.store.lifecycle.inserts import NewSandbox, SandboxSource
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import snapshots
from fireyard.store.tenancy.keys import Caller

_REFUSED_BY_HOST = (Code.NO_CAPACITY, Code.HOST_UNREACHABLE)
_RECENT_HOSTS_TRIED = 3
_POOLED_VMS_TRIED = 2
_ALL_RESERVED = (
    "The remaining capacity is reserved for sandboxes that are waiting to resume. Retry shortly."
)


class Lifecycle:
    def __init__(
        self,
        database: Database,
        operations: Executor,
        origins: Sources,
        egress: Egress,
        pools: PoolClaims,
        volumes: Volumes,
        settings: ControlSettings,
    ) -> None:
        self._database = database
        self._operations = operations
        self._origins = origins
        self._egress = egress
        self._pools = pools
        self._volumes = volumes
        self._settings = settings
        self._rankings = RankingCache()

    async def create(
        self,
        caller: Caller,
        request: CreateSandbox,
        idempotency_key: str | None,
        origin: SandboxSource | None = None,
    ) -> SandboxRow:
        """An `origin` stands in for the one that the request names."""
        started = time.monotonic()
        try:
            made = await self._create_or_find(caller, request, idempotency_key, origin)
        except Exception as error:
            if is_our_fault(getattr(error, "status", 500)):
                CREATE_SECONDS.labels("failed").observe(time.monotonic() - started)
            raise
        logs.bind(sandbox_id=made.id)
        CREATE_SECONDS.labels(made.source).observe(time.monotonic() - started)
        return made

    async def find(
        self, caller: Caller, sandbox_id: str, or_deleted: bool = False, to_oversee: bool = False
    ) -> SandboxRow:
        """Operators oversee every organisation's sandboxes, though they can use only their own."""
        sandbox = await sandboxes.find(self._database, sandbox_id) if is_id(sandbox_id) else None
        oversees = to_oversee and caller.is_operator
        if sandbox is None or not (oversees or sandbox.is_visible_to(caller)):
            raise NotFoundError(Code.SANDBOX_NOT_FOUND, f"There is no sandbox {sandbox_id[:64]!r}.")
        logs.bind(sandbox_id=sandbox.id)
        if sandbox.state == State.DELETED and not or_deleted:
            raise deleted_error(sandbox_id)
        return sandbox

    async def update(self, sandbox: SandboxRow, changes: UpdateSandbox) -> SandboxRow:
        if changes.network:
            require_within(sandbox.network_ceiling, changes.network.policy, "network")
        owners = (sandbox.id, sandbox.project_id, sandbox.organisation_id)
        await self._egress.require_known(changes.credentials, *owners)
        if not (updated := await sandboxes.update(self._database, sandbox.id, changes)):
            raise deleted_error(sandbox.id)
        if not changes.changes_egress:
            return updated
        if updated.operation in ("create", "resume"):  # It is starting with the old settings.
            updated = await self._operations.settled(updated)
        return await self._egress.enforce(updated)

    async def delete(self, sandbox: SandboxRow) -> None:
        """Delete it now. If its worker is away, the VM is removed when the worker is back.

        If it writes volumes, this raises unless all that it wrote to them has been saved.
        """
        deleted = await transitions.begin_delete(self._database, sandbox)
        deleted = deleted or await sandboxes.find(self._database, sandbox.id)
        if deleted and deleted.writes_volumes:
            await self._see_volumes_saved(deleted)
        elif deleted:
            finishing = self._operations.finish(deleted)
            await asyncio.wait([finishing], timeout=self._settings.worker_outage_seconds)

    async def create_on(self, new: NewSandbox, host: HostInfo) -> SandboxRow | None:
        """Returns None if the idempotency key was used before."""
        placed = await inserts.place(self._database, new, host)
        return placed and await self._see_created(placed)

    async def _create_or_find(
        self,
        caller: Caller,
        request: CreateSandbox,
        idempotency_key: str | None,
        origin: SandboxSource | None,
    ) -> SandboxRow:
        try:
            origin = origin or await self._origins.of_create(caller, request)
            new = await self._describe(caller, request, origin, idempotency_key)
            if made := await self._make(new):
                return made
            refusal: Exception = no_capacity_error("Another request has the same Idempotency-Key.")
        except (ForbiddenError, NotFoundError, UnavailableError) as error:
            refusal = error  # It may not have been refused when it was first asked for.
        earlier = await find_earlier(
            self._database, caller.project_id, idempotency_key, fingerprint(request)
        )
        if earlier is None:
            raise refusal
        return await self._see_created(earlier)

    async def _see_volumes_saved(self, deleted: SandboxRow) -> None:
        try:
            await self._operations.see_through(deleted)
        except FireyardError as error:
            latest = await sandboxes.find(self._database, deleted.id)
            if latest and latest.operation:
                detail = (
                    f"Sandbox {deleted.id} is deleted, but its volumes are not saved yet. "
                    f"{error.detail} Repeat the delete to wait for the save."
                )
                raise UnavailableError(Code.STORAGE_FAILED, detail) from error
        require_no_loss(await sandboxes.find(self._database, deleted.id) or deleted)

    async def _make(self, new: NewSandbox) -> SandboxRow | None:
        """Returns None if the idempotency key was used before."""
        made, failed_hosts = None, set[str]()
        for _ in range(0 if new.volumes else _POOLED_VMS_TRIED):
            if not (claimed := await self._pools.claim(new)) or (made := await self._take(claimed)):
                break
            failed_hosts.add(claimed.host)
        made = made or await self._restore(new, failed_hosts)
        if made and not new.volumes:
            self._pools.count(new, is_hit=made.source == "pool")
        return made

    async def _take(self, claimed: SandboxRow) -> SandboxRow | None:
        """Confirm that a claimed VM runs. If it is dead or out of reach, undo the claim."""
        try:
            if claimed.operation is None:  # A VM that must be unpaused is confirmed by that.
                await self._operations.confirm_running(claimed)
            return await self._see_created(claimed)
        except (ConflictError, UnavailableError) as error:
            if error.code in (Code.DATABASE_UNAVAILABLE, Code.SANDBOX_DELETED):
                raise
            if error.code == Code.HOST_UNREACHABLE:  # The host's other pooled VMs would fail too.
                await pooled_vms.dismiss_all_on(self._database, claimed.host)
        latest = await self._operations.get(claimed.id)
        while not (withdrawn := await transitions.undo_create(self._database, latest)):
            latest = await self._operations.get(claimed.id)
        self._operations.finish(withdrawn)
        return None

    async def _restore(self, new: NewSandbox, failed_hosts: set[str]) -> SandboxRow | None:
        """Start a new VM from a snapshot. `failed_hosts` are tried last."""
        origin, size = new.origin, new.origin.size
        reserved = await unmet_demand.list_reserved(self._database)
        for _ in range(0 if reserved or failed_hosts else _RECENT_HOSTS_TRIED):
            if not (host := self._rankings.best(origin.shape)):
                break
            try:
                return await self.create_on(new, host)
            except UnavailableError as error:
                if error.code not in _REFUSED_BY_HOST:
                    raise
                self._rankings.strike(origin.shape, host)
        source = origin.snapshot_id and await snapshots.find(self._database, origin.snapshot_id)
        fleet = await hosts.list_all(self._database, self._settings.host_silence_seconds)
        able = able_to_run(fleet, size, source.traits if source else None)
        open_hosts = without_reserved(able, reserved)
        if source:
            ranked = rank_hosts(open_hosts, size, with_copy=source.host)
        else:
            ranked = rank_hosts(open_hosts, size, with_base=base_shape(origin.release, size))
        self._rankings.remember(origin.shape, ranked, len(fleet))
        is_all_reserved = not ranked and rank_hosts(able, size)
        cause = _ALL_RESERVED if is_all_reserved else why_none_has_room(able, size)
        for host in sorted(shortlist(ranked), key=lambda host: host.name in failed_hosts):
            try:
                return await self.create_on(new, host)
            except UnavailableError as error:
                if error.code not in _REFUSED_BY_HOST:
                    raise
                cause = error.detail
        await unmet_demand.record(self._database, new.project_id, new.idempotency_key, size)
        raise no_capacity_error(cause)

    async def _see_created(self, sandbox: SandboxRow) -> SandboxRow:
        latest: SandboxRow | None = sandbox
        if sandbox.state == State.CREATING or sandbox.operation == "unpause":
            latest = await asyncio.shield(self._operations.finish(sandbox))
            latest = latest or await sandboxes.find(self._database, sandbox.id)
        elif sandbox.is_egress_behind:
            self._egress.push(sandbox)  # Its first request waits for this, if it must.
        if latest is None or latest.state == State.DELETED:
            raise ConflictError(Code.SANDBOX_DELETED, f"Sandbox {sandbox.id} was deleted.")
        require_alive(latest)
        return latest

    async def _describe(
        self,
        caller: Caller,
        request: CreateSandbox,
        origin: SandboxSource,
        idempotency_key: str | None,
    ) -> NewSandbox:
        network = caller.network_default or NetworkPolicy()
        if request.network:
            network = request.network.policy
            require_within(caller.network_ceiling, network, "network")
        owners = (caller.organisation_id, caller.project_id)
        await self._egress.require_known(request.credentials, *owners)
        mounts = await self._volumes.describe_mounts(caller, request.volumes)
        return NewSandbox(
            *owners, request, origin, network, idempotency_key, fingerprint(request), mounts
        )


async def find_earlier(
    database: Database, project_id: str, idempotency_key: str | None, request_fingerprint: str
) -> SandboxRow | None:
    if idempotency_key is None:
        return None
    earlier = await sandboxes.find_by_idempotency_key(database, project_id, idempotency_key)
    if earlier and earlier.request_fingerprint != request_fingerprint:
        detail = "This Idempotency-Key was already used for a different sandbox."
        raise ConflictError(Code.IDEMPOTENCY_KEY_REUSED, detail, "Idempotency-Key")
    return earlier
