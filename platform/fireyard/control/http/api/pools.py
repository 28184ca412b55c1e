"""Operators' routes for pools of VMs that are started in advance."""

from fastapi import APIRouter

from fireyard.control.http.shared.dependencies import AnOperator, TheActions, TheServices
from fireyard.model.fields import Name, Page
from fireyard.model.pools import PoolInfo, PoolSpec
from fireyard.store.fleet import pools

router = APIRouter(prefix="/v1/pools", tags=["pools"])


@router.get("")
async def list_pools(services: TheServices, _: AnOperator) -> Page[PoolInfo]:
    """List pools."""
    return Page(items=[pool.info for pool in await pools.list_all(services.database)])


@router.get("/{name}")
async def show_pool(actions: TheActions, _: AnOperator, name: Name) -> PoolInfo:
    """Get a pool."""
    return (await actions.find_pool(name)).info


@router.put("/{name}")
async def set_pool(actions: TheActions, _: AnOperator, name: Name, spec: PoolSpec) -> PoolInfo:
    """Create a pool, or replace all its settings. The pool fills in the background."""
    return (await actions.set_pool(name, spec)).info


@router.delete("/{name}", status_code=204)
async def delete_pool(actions: TheActions, _: AnOperator, name: Name) -> None:
    """Delete a pool. Sandboxes that came from the pool are not affected."""
    await actions.delete_pool(name)
