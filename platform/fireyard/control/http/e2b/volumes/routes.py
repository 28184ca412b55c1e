"""Routes that create, list and delete volumes."""

from fastapi import APIRouter

from fireyard.control.http.e2b.common import tokens
from fireyard.control.http.e2b.common.dependencies import TheCaller
from fireyard.control.http.e2b.common.wire import AnyCaseName, Body, Json
from fireyard.control.http.shared.dependencies import IdempotencyKey, TheServices
from fireyard.control.sandboxes.volumes import find_volume
from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.volumes import CreateVolume, VolumeInfo
from fireyard.store.storage import volumes
from fireyard.store.tenancy.keys import Caller

router = APIRouter(prefix="/volumes")

_SIZE_MIB = 10 * 1024  # E2B's volumes have no size. Only written blocks use storage.


class NewVolume(Body):
    """A request to create a volume."""

    name: AnyCaseName


@router.post("", status_code=201)
async def create_volume(
    services: TheServices, caller: TheCaller, body: NewVolume, key: IdempotencyKey = None
) -> Json:
    """Create a volume, and return it with a token for its files."""
    request = CreateVolume(name=body.name, size_mib=_SIZE_MIB)
    return _with_token(services, caller, await services.volumes.create(caller, request, key))


@router.get("")
async def list_volumes(services: TheServices, caller: TheCaller) -> list[Json]:
    """List the project's volumes."""
    most = limits.VOLUMES_PER_PROJECT
    return list(
        map(_describe, await volumes.list_after(services.database, caller.project_id, "", most))
    )


@router.get("/{name}")
async def show_volume(services: TheServices, caller: TheCaller, name: AnyCaseName) -> Json:
    """Get a volume, with a token for its files."""
    return _with_token(services, caller, await find_volume(services.database, caller, name))


@router.delete("/{name}", status_code=204)
async def delete_volume(services: TheServices, caller: TheCaller, name: AnyCaseName) -> None:
    """Delete a volume."""
    await services.volumes.delete(caller, await find_volume(services.database, caller, name))


def _describe(volume: VolumeInfo) -> Json:
    return {"volumeID": volume.id, "name": volume.name}


def _with_token(services: Services, caller: Caller, volume: VolumeInfo) -> Json:
    return _describe(volume) | {"token": tokens.issue(services, "volume", volume.id, caller.id)}
