"""Operators' routes for the fleet's size, host replacement and the platform's keys."""

from typing import Annotated

from fastapi import APIRouter, Query

from fireyard.control.fleet.alerts import SAVE_GRACE_SECONDS, list_alerts
from fireyard.control.http.shared.dependencies import AnOperator, TheActions, TheServices
from fireyard.control.scheduling.rank import free_mib
from fireyard.model.fleet import (
    ChangeRoll,
    FleetStatus,
    Headroom,
    HostCount,
    RollInfo,
    ScaleFleet,
    StartRoll,
)
from fireyard.model.host_changes import RollPlan
from fireyard.model.rotation import KeyStatus, PlatformKey, RotateKey
from fireyard.store.fleet import autoscaler, pools, residents, rolls, unmet_demand
from fireyard.store.lifecycle import background_saves

router = APIRouter(prefix="/v1/fleet", tags=["fleet"])


@router.get("")
async def show_fleet(services: TheServices, _: AnOperator) -> FleetStatus:
    """Get the fleet's hosts, pools, free capacity and the autoscaler's latest decision."""
    database = services.database
    row, hosts = await autoscaler.read(database), await services.scheduler.list_hosts()
    serving = [host for host in hosts if host.takes_sandboxes]
    refused_mib = (await unmet_demand.measure(database)).total_mib
    saves_behind = await background_saves.count_behind(database, SAVE_GRACE_SECONDS)
    runbooks_url = services.settings.runbooks_url or "runbooks"
    return FleetStatus(
        hosts=list(hosts),
        groups=row.groups,
        pools=[pool.info for pool in await pools.list_all(database)],
        headroom=Headroom(
            capacity_mib=sum(host.memory_mib for host in serving),
            free_mib=free_mib(serving),
            pooled_mib=sum(host.pooled_memory_mib for host in serving),
            refused_mib=refused_mib,
        ),
        floor=row.current_floor,
        growing=row.growing,
        retiring=row.retiring,
        decision=row.decision,
        alerts=row.alerts,
        active_alerts=list_alerts(row.alerts, hosts, refused_mib, saves_behind, runbooks_url),
        moves=await residents.list_moves(database),
        roll=await rolls.latest(database),
        events=await autoscaler.list_events(database),
    )


@router.patch("")
async def scale_fleet(
    services: TheServices, actions: TheActions, operator: AnOperator, changes: ScaleFleet
) -> FleetStatus:
    """Set the fleet's minimum size or the autoscaler's switches. Deployments do not reset these."""
    await actions.scale(changes)
    return await show_fleet(services, operator)


@router.post("/roll", status_code=202)
async def start_roll(
    actions: TheActions, _: AnOperator, request: StartRoll | None = None
) -> RollInfo:
    """Start a roll, which replaces every host."""
    return await actions.start_roll(request or StartRoll())


@router.get("/roll-plan")
async def plan_roll(
    actions: TheActions, _: AnOperator, batch: Annotated[HostCount, Query()] = 1
) -> RollPlan:
    """Predict which hosts a roll would replace, and whose sandboxes would move. Nothing changes."""
    return await actions.plan_roll(batch)


@router.patch("/roll")
async def change_roll(actions: TheActions, _: AnOperator, changes: ChangeRoll) -> RollInfo:
    """Change the current roll.

    A paused roll starts no new replacement, but a drain that is in progress continues.
    """
    return await actions.change_roll(changes)


@router.get("/keys")
async def show_platform_keys(services: TheServices, _: AnOperator) -> KeyStatus:
    """Get the rotation status of the platform's keys."""
    return await services.rotation.status()


@router.post("/keys/{name}/rotate")
async def rotate_platform_key(
    services: TheServices, _: AnOperator, name: PlatformKey, request: RotateKey | None = None
) -> KeyStatus:
    """Rotate one of the platform's keys. Hosts pick up the new key after the response."""
    await services.rotation.rotate(name, (request or RotateKey()).step)
    return await services.rotation.status()
