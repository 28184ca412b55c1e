from fastapi import APIRouter

from fireyard.control.http.shared.dependencies import AnOperator, TheServices
from fireyard.control.scheduling.rank import free_mib
from fireyard.model.errors import Code, ConflictError, InvalidRequestError, NotFoundError
from fireyard.model.fleet import ChangeRoll, FleetStatus, Headroom, RollInfo, ScaleFleet, StartRoll
from fireyard.model.rotation import KeyStatus, PlatformKey, RotateKey
from fireyard.store.fleet import autoscaler, pools, rolls, unmet_demand

router = APIRouter(prefix="/v1/fleet", tags=["fleet"])


@router.get("")
async def show_fleet(services: TheServices, _: AnOperator) -> FleetStatus:
    database = services.database
    row, hosts = await autoscaler.read(database), await services.scheduler.list_hosts()
    serving = [host for host in hosts if host.takes_sandboxes]
    return FleetStatus(
        hosts=list(hosts),
        groups=row.groups,
        pools=[pool.info for pool in await pools.list_all(database)],
        headroom=Headroom(
            capacity_mib=sum(host.memory_mib for host in serving),
            free_mib=free_mib(serving),
            pooled_mib=sum(host.pooled_memory_mib for host in serving),
            refused_mib=await unmet_demand.unmet_mib(database),
        ),
        floor=row.current_floor,
        growing=row.growing,
        retiring=row.retiring,
        decision=row.decision,
        alerts=row.alerts,
        roll=await rolls.latest(database),
        events=await autoscaler.list_events(database),
    )


@router.patch("")
async def scale_fleet(
    services: TheServices, operator: AnOperator, changes: ScaleFleet
) -> FleetStatus:
    """Set a floor, or the autoscaler's switches. No deployment changes these."""
    settings = services.settings
    groups = settings.host_groups or filter(None, [settings.local_group])
    if changes.floor and changes.floor.hosts > (most := sum(group.max_size for group in groups)):
        detail = f"floor.hosts: the groups allow {most} host(s). Raise their maximum first."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "floor.hosts")
    await autoscaler.scale(services.database, changes)
    return await show_fleet(services, operator)


@router.post("/roll", status_code=202)
async def start_roll(
    services: TheServices, _: AnOperator, request: StartRoll | None = None
) -> RollInfo:
    """Begin to replace every host."""
    if services.cloud is None:
        raise InvalidRequestError(Code.INVALID_REQUEST, "This platform cannot launch hosts.")
    batch = (request or StartRoll()).batch
    if started := await rolls.start(services.database, batch, replaces_all=True):
        return started
    raise ConflictError(Code.ROLL_IN_PROGRESS, "A roll is unfinished. Resume or cancel that one.")


@router.patch("/roll")
async def change_roll(services: TheServices, _: AnOperator, changes: ChangeRoll) -> RollInfo:
    """A pause begins nothing more. A drain that is under way goes on."""
    if changed := await rolls.change(services.database, changes):
        return changed
    raise NotFoundError(Code.NOT_FOUND, "No roll is under way.")


@router.get("/keys")
async def show_platform_keys(services: TheServices, _: AnOperator) -> KeyStatus:
    return await services.rotation.status()


@router.post("/keys/{name}/rotate")
async def rotate_platform_key(
    services: TheServices, _: AnOperator, name: PlatformKey, request: RotateKey | None = None
) -> KeyStatus:
    """Replace one of the platform's own secrets. Hosts take it up afterwards."""
    await services.rotation.rotate(name, (request or RotateKey()).step)
    return await services.rotation.status()
