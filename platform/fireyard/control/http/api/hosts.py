"""Operators' routes for hosts."""

from typing import Annotated

from fastapi import APIRouter, Query

from fireyard.control.http.shared.dependencies import AnOperator, TheActions, TheServices
from fireyard.control.http.shared.queries import PageQuery, page
from fireyard.model.fields import Name, Page
from fireyard.model.host_changes import DrainPlan, RecoveredSandbox, RecoverHost
from fireyard.model.hosts import DrainHost, Fenced, HostInfo, SnapshotGroup
from fireyard.model.sandboxes import HostedSandbox
from fireyard.store.fleet import hosts
from fireyard.store.lifecycle import sandboxes
from fireyard.store.storage import snapshots

router = APIRouter(tags=["hosts"])


@router.get("/v1/hosts")
async def list_hosts(
    services: TheServices, _: AnOperator, query: Annotated[PageQuery, Query()]
) -> Page[HostInfo]:
    """List hosts, by name."""
    silence = services.settings.host_silence_seconds
    found = await hosts.list_after(services.database, silence, query.cursor or "", query.limit + 1)
    return page(found, query.limit, lambda host: host.name)


@router.get("/v1/hosts/{name}")
async def show_host(actions: TheActions, _: AnOperator, name: Name) -> HostInfo:
    """Get a host."""
    return await actions.find_host(name)


@router.get("/v1/hosts/{name}/sandboxes")
async def list_hosted_sandboxes(
    services: TheServices,
    actions: TheActions,
    _: AnOperator,
    name: Name,
    query: Annotated[PageQuery, Query()],
) -> Page[HostedSandbox]:
    """List the sandboxes on a host, from every organisation."""
    await actions.find_host(name)
    found = await sandboxes.list_on_host(
        services.database, name, query.cursor or "", query.limit + 1
    )
    return page(found, query.limit, lambda sandbox: sandbox.id)


@router.post("/v1/hosts/{name}/cordon")
async def cordon_host(actions: TheActions, _: AnOperator, name: Name) -> HostInfo:
    """Stop placing sandboxes on a host.

    Cordoning also stops a drain, unless the cloud provider is reclaiming the host.
    """
    return await actions.cordon(name)


@router.post("/v1/hosts/{name}/uncordon")
async def uncordon_host(actions: TheActions, _: AnOperator, name: Name) -> HostInfo:
    """Put a host in service, whether it was `cordoned`, `draining` or `on_trial`."""
    return await actions.uncordon(name)


@router.post("/v1/hosts/{name}/drain")
async def drain_host(
    actions: TheActions, _: AnOperator, name: Name, request: DrainHost | None = None
) -> HostInfo:
    """Start moving a host's sandboxes to other hosts.

    The empty host becomes `cordoned`. With `retire`, the empty host is terminated.
    """
    return await actions.drain(name, (request or DrainHost()).retire)


@router.get("/v1/hosts/{name}/drain-plan")
async def plan_drain(actions: TheActions, _: AnOperator, name: Name) -> DrainPlan:
    """Predict where a drain would move each of the host's sandboxes. Nothing changes."""
    return await actions.plan_drain(name)


@router.post("/v1/hosts/{name}/fence")
async def fence_host(actions: TheActions, _: AnOperator, name: Name) -> Fenced:
    """Declare that nothing runs on an unresponsive host, so its sandboxes can run elsewhere."""
    return await actions.fence_silent_host(name)


@router.post("/v1/hosts/{name}/recover")
async def recover_host(
    actions: TheActions, _: AnOperator, name: Name, request: RecoverHost | None = None
) -> Page[RecoveredSandbox]:
    """Return every organisation's sandboxes that failed in the host's fence to their last saves.

    The response says what each sandbox lost. A repeat tries the failures again, and reports on
    the same sandboxes.
    """
    return Page(items=await actions.recover(name, request or RecoverHost()))


@router.delete("/v1/hosts/{name}/unknown-vms/{vm_id}", status_code=204)
async def discard_unknown_vm(actions: TheActions, _: AnOperator, name: Name, vm_id: Name) -> None:
    """Terminate a VM that the database has no record of, and permanently delete its disk."""
    await actions.discard_unknown_vm(name, vm_id)


@router.get("/v1/snapshot-groups")
async def list_snapshot_groups(services: TheServices, _: AnOperator) -> Page[SnapshotGroup]:
    """List the kinds of host that stored snapshots need, and how many such hosts are ready."""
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
