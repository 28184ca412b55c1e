"""Keeping each warm pool at its target."""

import logging

from fireyard.control.sandboxes.sources import source_for_pool
from fireyard.control.scheduling.rank import can_hold_standby_vms, spread_pooled, why_none_has_room
from fireyard.control.scheduling.scheduler import HOST_DECLINED
from fireyard.control.wiring import Services
from fireyard.model.errors import Code, FireyardError, InvalidRequestError, NotFoundError
from fireyard.model.hosts import StartVmRequest
from fireyard.model.snapshots import Restore, SnapshotSource
from fireyard.planning.pools import PoolDemand, observe, pool_target
from fireyard.store.fleet import pooled_vms, pools
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.fleet.pooled_vms import PooledVm
from fireyard.store.fleet.pools import PoolRow
from fireyard.store.lifecycle.inserts import SandboxSource
from fireyard.store.storage import snapshots

log = logging.getLogger(__name__)

_RETRY_SECONDS = 15


async def reconcile_pools(services: Services) -> None:
    database = services.database
    rows = await pools.list_all(database)
    if {pool.name: pool.declared for pool in rows if pool.declared} != services.settings.pools:
        await pools.declare(database, services.settings.pools)
        rows = await pools.list_all(database)
    fleet = {host.name: host for host in await services.scheduler.list_hosts()}
    vms = await pooled_vms.list_all(database)
    gone = {vm.id for vm in vms if vm.host not in fleet or fleet[vm.host].lost_at}
    await pooled_vms.forget(database, sorted(gone))
    vms = [vm for vm in vms if vm.id not in gone]

    names = {pool.name for pool in rows}
    unwanted = {vm.id for vm in vms if vm.pool not in names or not _is_good_home(fleet[vm.host])}
    usable = [vm for vm in vms if vm.id not in unwanted and vm.state != "leaving"]
    usable.sort(key=lambda vm: (vm.state != "ready", -fleet[vm.host].used_memory_mib))
    origins: dict[str, SandboxSource] = {}
    for pool in rows:
        own = [vm for vm in usable if vm.pool == pool.name]
        origin, kept = await _tend(services, pool, own)
        unwanted |= {vm.id for vm in own} - {vm.id for vm in kept}
        origins |= {origin.shape: origin} if origin else {}
    await pooled_vms.dismiss(database, sorted(unwanted))

    for vm in await pooled_vms.list_all(database):
        if vm.host not in fleet or not fleet[vm.host].is_ready:
            continue
        if vm.state == "leaving":
            services.background.start_once(f"dismiss {vm.id}", services.launcher.remove_pooled(vm))
        elif vm.state == "starting" and vm.shape in origins:
            services.background.start_once(f"warm {vm.id}", _warm(services, vm, origins[vm.shape]))


def _is_good_home(host: HostRow) -> bool:
    return host.status == "in_service" and host.pressure == "none"


async def _tend(
    services: Services, pool: PoolRow, own: list[PooledVm]
) -> tuple[SandboxSource | None, list[PooledVm]]:
    """Set its target, and order what it lacks. Returns its origin, and the VMs that it keeps."""
    arrivals = pool.hits + pool.misses - pool.arrivals_seen
    before = PoolDemand.model_validate(pool.demand)
    demand = observe(before, arrivals, pool.unobserved_seconds, pool.refill_seconds)
    target = pool_target(demand, pool.spec, services.clock.now())
    origin, kept, problem = None, [], None
    try:
        origin = await source_for_pool(services.database, pool.spec)
    except (InvalidRequestError, NotFoundError) as error:
        problem = error.detail
    else:
        kept = [vm for vm in own if vm.shape == origin.shape][:target]
        if len(kept) < target and pool.may_start:
            problem = await _order_more(services, pool, origin, target - len(kept))
    await pools.note_observed(services.database, pool, origin, demand.model_dump(), target, problem)
    return origin, kept


async def _order_more(
    services: Services, pool: PoolRow, origin: SandboxSource, count: int
) -> str | None:
    """Returns what stands in the way, if anything does."""
    source = await _source_of(services, origin)
    fleet = await services.scheduler.list_hosts()
    able = [host for host in fleet if source is None or host.can_load(source.traits)]
    if places := spread_pooled(able, origin.size, count):
        await pooled_vms.add(services.database, pool.name, origin, places)
    if places or any(host.starting_vms for host in filter(can_hold_standby_vms, able)):
        return None
    if source and fleet and not able:
        return f"No host can load its checkpoint, which needs {source.traits}."
    return why_none_has_room(able, origin.size)


async def _warm(services: Services, vm: PooledVm, origin: SandboxSource) -> None:
    """One from a checkpoint waits paused, so that its owner finds it as it was saved."""
    began, database = services.clock.monotonic(), services.database
    source = await _source_of(services, origin)
    order = StartVmRequest(
        generation=vm.generation,
        release=origin.release,
        size=origin.size,
        egress=services.egress.settings_of_pooled(vm),
        restore=source and Restore(source=source, is_continuation=False),
        is_spare=True,
        stays_paused=source is not None,
    )
    try:
        await services.workers.start(vm, order)
    except FireyardError as error:
        await pooled_vms.dismiss(database, [vm.id])
        # These say nothing of the pool: a sandbox took the room, or its worker is restarting.
        if error.code not in (*HOST_DECLINED, Code.STALE_GENERATION, Code.HOST_UNREACHABLE):
            log.warning("a VM of pool %s did not start: %r", vm.pool, error.detail)
            await pools.note_start_failed(database, vm.pool, error.detail, _RETRY_SECONDS)
        return
    await pooled_vms.mark_ready(database, vm)
    seconds = services.clock.monotonic() - began + services.settings.controller_seconds / 2
    await pools.note_refilled(database, vm.pool, seconds)


async def _source_of(services: Services, origin: SandboxSource) -> SnapshotSource | None:
    if origin.snapshot_id is None:
        return None
    source = await snapshots.find(services.database, origin.snapshot_id)
    if source is None:
        raise NotFoundError(Code.CHECKPOINT_NOT_FOUND, "Its checkpoint has just been deleted.")
    return source
