"""Hosts, as operators see and steer them."""

from typing import Annotated

from fastapi import APIRouter, Query

from fireyard.control.fleet.fencing import fence
from fireyard.control.http.shared.dependencies import AnOperator, TheServices
from fireyard.control.http.shared.queries import PageQuery, page
from fireyard.control.wiring import Services
from fireyard.model.errors import (
    Code,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
)
from fireyard.model.fields import Name, Page
from fireyard.model.hosts import (
    Cause,
    DrainHost,
    Fenced,
    HostInfo,
    HostStatus,
    SnapshotGroup,
)
from fireyard.model.sandboxes import HostedSandbox, State
from fireyard.store.fleet import host_status, hosts
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle import sandboxes
from fireyard.store.storage import snapshots

router = APIRouter(tags=["hosts"])


@router.get("/v1/hosts")
async def list_hosts(
    services: TheServices, _: AnOperator, query: Annotated[PageQuery, Query()]
) -> Page[HostInfo]:
    silence = services.settings.host_silence_seconds
    found = await hosts.list_after(services.database, silence, query.cursor or "", query.limit + 1)
    return page(found, query.limit, lambda host: host.name)


@router.get("/v1/hosts/{name}")
async def show_host(services: TheServices, _: AnOperator, name: Name) -> HostInfo:
    return await _find(services, name)


@router.get("/v1/hosts/{name}/sandboxes")
async def list_hosted_sandboxes(
    services: TheServices, _: AnOperator, name: Name, query: Annotated[PageQuery, Query()]
) -> Page[HostedSandbox]:
    """Those of every organisation."""
    await _find(services, name)
    found = await sandboxes.list_on_host(
        services.database, name, query.cursor or "", query.limit + 1
    )
    return page(found, query.limit, lambda sandbox: sandbox.id)


@router.post("/v1/hosts/{name}/cordon")
async def cordon_host(services: TheServices, _: AnOperator, name: Name) -> HostInfo:
    """Put nothing more on it. This also stops a drain, unless the cloud is taking the host."""
    return await _set_status(services, name, "cordoned", "operator")


@router.post("/v1/hosts/{name}/uncordon")
async def uncordon_host(services: TheServices, _: AnOperator, name: Name) -> HostInfo:
    """Put it in service, whether it was cordoned, draining or on trial."""
    return await _set_status(services, name, "in_service", None)


@router.post("/v1/hosts/{name}/drain")
async def drain_host(
    services: TheServices, _: AnOperator, name: Name, request: DrainHost | None = None
) -> HostInfo:
    """Begin to move its sandboxes to other hosts. Once it is empty, it is `cordoned`, or ended."""
    retires = request is not None and request.retire
    if retires and (await _find(services, name)).instance_id is None:
        detail = f"retire: host {name} is not known to be in any group, so it cannot be ended."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "retire")
    return await _set_status(services, name, "draining", "retire" if retires else "operator")


@router.post("/v1/hosts/{name}/fence")
async def fence_host(services: TheServices, _: AnOperator, name: Name) -> Fenced:
    """Declare that nothing runs on a silent host, so that its sandboxes may run elsewhere."""
    silence = services.settings.host_silence_seconds
    is_silent = await hosts.mark_lost_if_silent(services.database, name, silence)
    if is_silent is None:
        raise _no_such_host(name)
    if not is_silent:
        detail = f"Host {name} is still reporting. Only one that is gone for good may be fenced."
        raise ConflictError(Code.HOST_IS_ALIVE, detail)
    return await fence(services.database, name)


@router.delete("/v1/hosts/{name}/unknown-vms/{vm_id}", status_code=204)
async def discard_unknown_vm(services: TheServices, _: AnOperator, name: Name, vm_id: Name) -> None:
    """End a VM that the database has no record of, and remove its disk, for good."""
    host = await _find(services, name)
    if vm_id not in host.unknown_vms:
        raise NotFoundError(Code.NOT_FOUND, f"Host {name} reports no unknown VM {vm_id!r}.")
    if (known := await sandboxes.find(services.database, vm_id)) and known.state != State.DELETED:
        detail = (
            f"It is a later life of a sandbox of {known.organisation}. A running one is taken back "
            "once there is quota for it. Deleting the sandbox removes it."
        )
        raise ConflictError(Code.ALREADY_EXISTS, detail)
    await services.workers.remove_unknown(host, vm_id)


@router.get("/v1/snapshot-groups")
async def list_snapshot_groups(services: TheServices, _: AnOperator) -> Page[SnapshotGroup]:
    """The kinds of host that stored snapshots need, and how many of each there are."""
    fleet = await services.scheduler.list_hosts()
    groups = [
        SnapshotGroup(
            **group.traits.model_dump(),
            snapshots=group.snapshots,
            stored_bytes=group.stored_bytes,
            hosts=sum(host.is_ready and host.can_load(group.traits) for host in fleet),
        )
        for group in await snapshots.count_by_traits(services.database)
    ]
    return Page(items=groups)


async def _find(services: Services, name: str) -> HostRow:
    host = await hosts.find(services.database, services.settings.host_silence_seconds, name)
    if host is None:
        raise _no_such_host(name)
    return host


async def _set_status(
    services: Services, name: str, status: HostStatus, cause: Cause | None
) -> HostRow:
    while True:
        host = await _find(services, name)
        if host.status == "ending" or host.cause in ("termination", "spot"):
            detail = f"Host {name} is being ended ({host.cause}), and that cannot be stopped."
            raise ConflictError(Code.HOST_IS_ENDING, detail)
        if await host_status.change_status(services.database, host, status, cause):
            return await _find(services, name)


def _no_such_host(name: str) -> NotFoundError:
    return NotFoundError(Code.NOT_FOUND, f"There is no host named {name!r}.")
