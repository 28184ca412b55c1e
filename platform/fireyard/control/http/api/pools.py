from fastapi import APIRouter

from fireyard.control.http.shared.dependencies import AnOperator, TheServices
from fireyard.control.sandboxes.sources import source_for_pool
from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.errors import Code, ConflictError, InvalidRequestError, NotFoundError
from fireyard.model.fields import Name, Page
from fireyard.model.pools import PoolInfo, PoolSpec
from fireyard.store.fleet import pools
from fireyard.store.fleet.pools import PoolRow

router = APIRouter(prefix="/v1/pools", tags=["pools"])


@router.get("")
async def list_pools(services: TheServices, _: AnOperator) -> Page[PoolInfo]:
    return Page(items=[pool.info for pool in await pools.list_all(services.database)])


@router.get("/{name}")
async def show_pool(services: TheServices, _: AnOperator, name: Name) -> PoolInfo:
    return (await _find(services, name)).info


@router.put("/{name}")
async def set_pool(services: TheServices, _: AnOperator, name: Name, spec: PoolSpec) -> PoolInfo:
    """Make a pool, or replace all its settings. It fills in the background."""
    await source_for_pool(services.database, spec)
    if not await pools.put(services.database, name, spec):
        detail = f"There are {limits.POOLS} pools, the limit. Delete one first."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail)
    return (await _find(services, name)).info


@router.delete("/{name}", status_code=204)
async def delete_pool(services: TheServices, _: AnOperator, name: Name) -> None:
    """Sandboxes that came from it are not affected."""
    if (await _find(services, name)).declared:
        raise ConflictError(
            Code.POOL_IS_DECLARED,
            f"Pool {name} is declared in the platform's settings, and would come back. Remove it "
            "there, or set its minimum and maximum to 0.",
        )
    await pools.delete(services.database, name)


async def _find(services: Services, name: str) -> PoolRow:
    if pool := await pools.find(services.database, name):
        return pool
    raise NotFoundError(Code.NOT_FOUND, f"There is no pool named {name!r}.")
