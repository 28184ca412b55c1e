"""The routes that control calls. Mutual TLS has already proved that the caller is control.

`generation` rises each time that a sandbox gets a new VM, and `sequence` with each operation on a
VM. The worker rejects a request with an older number, so control can safely repeat any request.
"""

import os
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, FastAPI, Path, Query, Request, Response

from fireyard.model.errors import Code, FireyardError, UnavailableError
from fireyard.model.gateway import EgressInForce, EgressSettings
from fireyard.model.hosts import StartVmRequest, StartVms, VmsStarted, VmStarted
from fireyard.model.load import HostLoad
from fireyard.model.sandboxes import MachineSize
from fireyard.model.snapshots import (
    Captured,
    CaptureLeftDisk,
    CaptureRequest,
    Changed,
    FetchSnapshot,
    StoreSnapshot,
)
from fireyard.model.templates import TemplateVersion
from fireyard.model.volumes import Versions
from fireyard.serving import phases
from fireyard.serving.concurrency import for_each
from fireyard.serving.problems import answer_errors_with_problems
from fireyard.serving.requests import ObserveRequests
from fireyard.worker.egress.decision_sender import DecisionSender
from fireyard.worker.sandboxes.host import SandboxHost
from fireyard.worker.sandboxes.restore_sources import RestoreSources
from fireyard.worker.storage.templates import TemplateDisks
from fireyard.worker.storage.transfers import Requester

Id = Annotated[str, Path(pattern=r"^[a-z0-9]{1,64}$")]
# The id of the organisation whose share of the transfer queue a request uses.
TenantId = Annotated[str | None, Query()]

_STARTS_AT_ONCE = max(8, os.cpu_count() or 1)
# These routes are polled, or are called for every command.
_ROUTINE = r"/(guest|changes/\w+|decisions|load|jobs/\w+/[a-z-]+)$"


async def report_busy_to_old_control(request: Request) -> AsyncIterator[None]:
    """Turn `host_busy` into `no_capacity` for a request that names no tenant.

    Control of fc98081 never names a tenant, and tries another host only after `no_capacity`.
    Current control omits the tenant only for a standby VM, where it treats both codes alike.
    """
    try:
        yield
    except UnavailableError as error:
        if error.code == Code.HOST_BUSY and "tenant" not in request.query_params:
            raise UnavailableError(Code.NO_CAPACITY, error.detail) from error
        raise


def create_app(
    host: SandboxHost, sources: RestoreSources, templates: TemplateDisks, decisions: DecisionSender
) -> FastAPI:
    """Return the app with the routes for sandboxes, snapshots and template disks."""
    app = FastAPI(openapi_url=None, dependencies=[Depends(report_busy_to_old_control)])
    answer_errors_with_problems(app)
    app.add_middleware(ObserveRequests, routine=_ROUTINE)

    # During an upgrade from fc98081, old control starts most sandboxes through /v1.
    @app.put("/v1/sandboxes/{sandbox_id}")
    @app.put("/v2/sandboxes/{sandbox_id}")
    @app.put("/v3/sandboxes/{sandbox_id}")
    async def start(sandbox_id: Id, request: StartVmRequest) -> VmStarted:
        stopwatch = phases.start()
        await host.start(sandbox_id, request, sources)
        phases.end("network")
        return VmStarted(phases=stopwatch.seconds)

    @app.put("/v3/sandboxes")
    async def start_many(request: StartVms) -> VmsStarted:
        errors = {}

        async def start_one(sandbox_id: str) -> None:
            try:
                await host.start(sandbox_id, request.request_for(sandbox_id), sources)
            except FireyardError as error:
                errors[sandbox_id] = error.to_problem()

        await for_each(request.keys, start_one, _STARTS_AT_ONCE)
        return VmsStarted(errors=errors)

    @app.post("/v1/sandboxes/{sandbox_id}/claim")
    async def claim(
        sandbox_id: Id, generation: int, sequence: int, settings: EgressSettings
    ) -> EgressInForce:
        return EgressInForce(version=await host.claim(sandbox_id, generation, sequence, settings))

    @app.put("/v1/sandboxes/{sandbox_id}/egress")
    async def set_egress(
        sandbox_id: Id, generation: int, settings: EgressSettings
    ) -> EgressInForce:
        return EgressInForce(version=await host.set_egress(sandbox_id, generation, settings))

    @app.post("/v1/sandboxes/{sandbox_id}/pause", status_code=204)
    async def pause(sandbox_id: Id, generation: int, sequence: int) -> None:
        await host.require(sandbox_id, generation).pause(sequence)

    @app.post("/v1/sandboxes/{sandbox_id}/unpause", status_code=204)
    async def unpause(sandbox_id: Id, generation: int, sequence: int) -> None:
        await host.require(sandbox_id, generation).unpause(sequence)

    @app.put("/v1/sandboxes/{sandbox_id}/disk", status_code=204)
    async def grow_disk(sandbox_id: Id, generation: int, size: MachineSize) -> None:
        await host.require(sandbox_id, generation).grow_disk(size.disk_mib)

    @app.post("/v1/sandboxes/{sandbox_id}/capture")
    async def capture(
        sandbox_id: Id, generation: int, sequence: int, request: CaptureRequest
    ) -> Captured:
        return await host.capture(sandbox_id, generation, sequence, request)

    @app.post("/v1/sandboxes/{sandbox_id}/capture-left-disk")
    async def capture_left_disk(
        sandbox_id: Id, generation: int, request: CaptureLeftDisk
    ) -> Captured:
        return await host.capture_left_disk(sandbox_id, generation, request)

    @app.post("/v1/sandboxes/{sandbox_id}/stop", status_code=204)
    async def stop(sandbox_id: Id, generation: int) -> None:
        await host.stop(sandbox_id, generation)

    @app.post("/v1/sandboxes/{sandbox_id}/volumes/detach")
    async def detach_volumes(sandbox_id: Id, generation: int) -> Versions:
        folder = await host.detach_volumes(sandbox_id, generation)
        return host.describe_detached(sandbox_id, generation, folder)

    @app.put("/v2/sandboxes/{sandbox_id}/volumes", status_code=204)
    async def store_detached(
        sandbox_id: Id, generation: int, request: Versions, tenant: str
    ) -> None:
        await host.store_detached(sandbox_id, generation, request.ids, tenant)

    @app.put("/v1/sandboxes/{sandbox_id}/snapshot", status_code=204)
    async def store(sandbox_id: Id, request: StoreSnapshot, tenant: str) -> None:
        await host.store(sandbox_id, request, tenant)

    @app.get("/v1/sandboxes/{sandbox_id}/changes/{snapshot_id}")
    async def has_changed(sandbox_id: Id, generation: int, snapshot_id: Id) -> Changed:
        sandbox = host.require(sandbox_id, generation)
        return Changed(has_changed=await sandbox.has_changed(snapshot_id))

    @app.delete("/v1/sandboxes/{sandbox_id}", status_code=204)
    async def remove(sandbox_id: Id, generation: int) -> None:
        await host.remove(sandbox_id, generation)

    @app.post("/v1/sandboxes/{sandbox_id}/guest")
    async def call_guest(sandbox_id: Id, generation: int, request: Request) -> Response:
        """Relay one call to the agent without parsing it, so that new calls need no new worker."""
        call = await request.body()
        return Response(await host.require(sandbox_id, generation).relay(call))

    @app.post("/v1/snapshots/fetch", status_code=204)
    async def fetch(request: FetchSnapshot, tenant: TenantId = None) -> None:
        async with host.snapshots.fetched(request.source, request.release, tenant):
            pass

    @app.post("/v1/templates/fetch", status_code=204)
    async def fetch_template(template: TemplateVersion, tenant: TenantId = None) -> None:
        await templates.get(template.disk_sha256, Requester(tenant))

    @app.get("/v1/load")
    async def measure(seconds: int, only: str | None = None) -> HostLoad:
        return await host.load.measure(seconds, only)

    @app.post("/v1/decisions", status_code=204)
    async def deliver_decisions() -> None:
        await decisions.deliver()

    return app
