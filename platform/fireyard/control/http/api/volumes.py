"""Routes for volumes."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query

from fireyard.control.http.shared.dependencies import IdempotencyKey, TheCaller, TheServices
from fireyard.control.http.shared.queries import PageQuery, page
from fireyard.control.sandboxes.volumes import find_volume
from fireyard.model.fields import Name, Page
from fireyard.model.volumes import CreateVolume, VolumeInfo
from fireyard.store.storage import volumes
from fireyard.store.storage.volumes import VolumeRow

router = APIRouter(prefix="/v1/volumes", tags=["volumes"])


async def _volume(services: TheServices, caller: TheCaller, name: Name) -> VolumeRow:
    return await find_volume(services.database, caller, name)


TheVolume = Annotated[VolumeRow, Depends(_volume)]


@router.post("", status_code=201)
async def create_volume(
    services: TheServices,
    caller: TheCaller,
    request: CreateVolume,
    idempotency_key: IdempotencyKey = None,
) -> VolumeInfo:
    """Create an empty volume, or clone a volume. Cloning copies no data."""
    return await services.volumes.create(caller, request, idempotency_key)


@router.get("")
async def list_volumes(
    services: TheServices, caller: TheCaller, query: Annotated[PageQuery, Query()]
) -> Page[VolumeInfo]:
    """List the project's volumes, by name."""
    found = await volumes.list_after(
        services.database, caller.project_id, query.cursor or "", query.limit + 1
    )
    return page(found, query.limit, lambda last: last.name)


@router.get("/{name}")
async def show_volume(volume: TheVolume) -> VolumeInfo:
    """Get a volume."""
    return volume


@router.post("/{name}/save")
async def save_volume(services: TheServices, caller: TheCaller, volume: TheVolume) -> VolumeInfo:
    """Save a volume. The response comes once all writes so far are in the object store."""
    return await services.volumes.save(caller, volume)


@router.delete("/{name}", status_code=204)
async def delete_volume(services: TheServices, caller: TheCaller, volume: TheVolume) -> None:
    """Delete a volume. Its clones are not affected."""
    await services.volumes.delete(caller, volume)
