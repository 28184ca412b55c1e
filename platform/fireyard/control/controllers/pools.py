"""Keeping each warm pool at its target."""

import logging
from collections import defaultdict

from fireyard.control.egress.enforcement import NO_NETWORK
from fireyard.control.sandboxes.sources import source_for_pool
from fireyard.control.scheduling.rank import (
    can_hold_standby_vms,
    room_for,
    spread_pooled,
    why_none_has_room,
)
from fireyard.control.scheduling.scheduler import HOST_DECLINED
from fireyard.control.wiring import Services
from fireyard.model.errors import Code, FireyardError, InvalidRequestError, NotFoundError
from fireyard.model.hosts import POOLED_GENERATION, StartVmRequest, StartVms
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
# The host is full or busy, or its worker is restarting.
_NOT_THE_POOLS_FAULT = (*HOST_DECLINED, Code.STALE_GENERATION, Code.HOST_UNREACHABLE)


async def reconcile_pools(services: Services) -> None:
    """Update each pool's target, start the VMs that it lacks, and remove unwanted VMs."""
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
    unwanted = {
        vm.id for vm in vms if vm.pool not in names or not _can_keep_pooled_vms(fleet[vm.host])
    }
    usable = [vm for vm in vms if vm.id not in unwanted and vm.state != "leaving"]
    usable.sort(key=lambda vm: (vm.state != "ready", -fleet[vm.host].used_memory_mib))
    sources: dict[str, SandboxSource] = {}
    for pool in rows:
        own = [vm for vm in usable if vm.pool == pool.name]
        source, kept = await _reconcile_pool(services, pool, own, fleet)
        unwanted |= {vm.id for vm in own} - {vm.id for vm in kept}
        sources |= {source.shape: source} if source else {}
    await pooled_vms.dismiss(database, sorted(unwanted))

    starting: defaultdict[tuple[str, str, str], list[PooledVm]] = defaultdict(list)
    for vm in await pooled_vms.list_all(database):
        if vm.host not in fleet or not fleet[vm.host].is_ready:
            continue
        if vm.state == "leaving":
            services.background.start_once(f"dismiss {vm.id}", services.launcher.remove_pooled(vm))
        elif vm.state == "starting" and vm.shape in sources:
            starting[vm.host, vm.pool, vm.shape].append(vm)
    for key, together in starting.items():
        services.background.start_once(key, _start_vms(services, together, sources[key[-1]]))


def _can_keep_pooled_vms(host: HostRow) -> bool:
    return host.status == "in_service" and host.pressure == "none"


async def _reconcile_pool(
    services: Services, pool: PoolRow, own: list[PooledVm], fleet: dict[str, HostRow]
) -> tuple[SandboxSource | None, list[PooledVm]]:
    """Set a pool's target and add VMs up to it. Return its source and the VMs that it keeps."""
    arrivals = pool.hits + pool.misses - pool.arrivals_seen
    before = PoolDemand.model_validate(pool.demand)
    demand = observe(before, arrivals, pool.unobserved_seconds, pool.refill_seconds)
    target = pool_target(demand, pool.spec, services.clock.now())
    source, kept, problem = None, [], None
    try:
        source = await source_for_pool(services.database, pool.spec)
    except (InvalidRequestError, NotFoundError) as error:
        problem = error.detail
    else:
        # A pooled VM reserves no vCPUs, so its host may have run out of them.
        claimable = [vm for vm in own if room_for(fleet[vm.host], source.size)]
        kept = [vm for vm in claimable if vm.shape == source.shape][:target]
        if len(kept) < target and pool.may_start:
            problem = await _add_vms(services, pool, source, target - len(kept))
    await pools.note_observed(services.database, pool, source, demand.model_dump(), target, problem)
    return source, kept


async def _add_vms(
    services: Services, pool: PoolRow, source: SandboxSource, count: int
) -> str | None:
    """Assign up to `count` new pooled VMs to hosts. Return the reason if none can be placed."""
    snapshot = await _snapshot_of(services, source)
    fleet = await services.scheduler.list_hosts()
    able = [host for host in fleet if snapshot is None or host.can_load(snapshot.traits)]
    if places := spread_pooled(able, source.size, count):
        await pooled_vms.add(services.database, pool.name, source, places)
    if places or any(host.starting_vms for host in filter(can_hold_standby_vms, able)):
        return None
    if snapshot and fleet and not able:
        return f"No host can load the checkpoint, which needs {snapshot.traits}."
    return why_none_has_room(able, source.size)


async def _start_vms(services: Services, vms: list[PooledVm], source: SandboxSource) -> None:
    """Start a pool's VMs on one host. A VM from a checkpoint waits paused, exactly as saved."""
    began, database, pool = services.clock.monotonic(), services.database, vms[0].pool
    snapshot = await _snapshot_of(services, source)
    common = StartVmRequest(
        generation=POOLED_GENERATION,
        release=source.release,
        size=source.size,
        egress=NO_NETWORK,
        restore=snapshot and Restore(source=snapshot, is_continuation=False),
        is_spare=True,
        stays_paused=snapshot is not None,
    )
    request = StartVms(common=common, keys=services.egress.keys_of(vms))
    try:
        errors = await services.workers.start_many(vms, request)
    except FireyardError as error:
        errors = dict.fromkeys(request.keys, error)
    await pooled_vms.dismiss(database, list(errors))
    if started := [vm.id for vm in vms if vm.id not in errors]:
        await pooled_vms.mark_ready(database, started)
        seconds = services.clock.monotonic() - began + services.settings.controller_seconds / 2
        await pools.note_refilled(database, pool, seconds)
    if faults := [error for error in errors.values() if error.code not in _NOT_THE_POOLS_FAULT]:
        log.warning("a VM of pool %s did not start: %r", pool, faults[0].detail)
        await pools.note_start_failed(database, pool, faults[0].detail, _RETRY_SECONDS)


async def _snapshot_of(services: Services, source: SandboxSource) -> SnapshotSource | None:
    if source.snapshot_id is None:
        return None
    snapshot = await snapshots.find(services.database, source.snapshot_id)
    if snapshot is None:
        raise NotFoundError(
            Code.CHECKPOINT_NOT_FOUND, "The pool's checkpoint has just been deleted."
        )
    return snapshot
