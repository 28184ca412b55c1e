"""The routes that control calls. TLS has already shown that the caller is control."""

from typing import Annotated

from fastapi import FastAPI, Path, Query, Request, Response

from fireyard.model.errors import Code, ConflictError
from fireyard.model.gateway import EgressInForce, EgressSettings
from fireyard.model.hosts import StartVmRequest
from fireyard.model.snapshots import (
    Captured,
    CaptureLeftDisk,
    CaptureRequest,
    FetchSnapshot,
    Stored,
    StoreSnapshot,
)
from fireyard.model.templates import TemplateVersion
from fireyard.model.volumes import StoredVersions, Versions
from fireyard.serving.problems import answer_errors_with_problems
from fireyard.serving.requests import ObserveRequests
from fireyard.worker.decisions import DecisionCourier
from fireyard.worker.host import Host
from fireyard.worker.origins import Origins

Id = Annotated[str, Path(pattern=r"^[a-z0-9]{1,64}$")]
# The id of the organisation whose turn a transfer uses.
Tenant = Annotated[str | None, Query()]

# These are polled, or come with every command.
_ROUTINE = r"/(guest|decisions|resolve-image|import-image|pack-snapshot)$"


def create_app(host: Host, origins: Origins, courier: DecisionCourier) -> FastAPI:
    app = FastAPI(openapi_url=None)
    answer_errors_with_problems(app)
    app.add_middleware(ObserveRequests, routine=_ROUTINE)

    # A worker that would ignore a placement's volumes or start command lacks the second.
    @app.put("/v1/sandboxes/{sandbox_id}", status_code=204)
    @app.put("/v2/sandboxes/{sandbox_id}", status_code=204)
    async def start(sandbox_id: Id, placement: StartVmRequest) -> None:
        await host.start(sandbox_id, placement, origins)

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

    @app.post("/v1/sandboxes/{sandbox_id}/capture")
    async def capture(
        sandbox_id: Id, generation: int, sequence: int, order: CaptureRequest
    ) -> Captured:
        return await host.capture(sandbox_id, generation, sequence, order)

    @app.post("/v1/sandboxes/{sandbox_id}/capture-left-disk")
    async def capture_left_disk(
        sandbox_id: Id, generation: int, order: CaptureLeftDisk
    ) -> Captured:
        return await host.capture_left_disk(sandbox_id, generation, order)

    @app.post("/v1/sandboxes/{sandbox_id}/stop", status_code=204)
    async def stop(sandbox_id: Id, generation: int) -> None:
        await host.stop(sandbox_id, generation)

    @app.post("/v1/sandboxes/{sandbox_id}/volumes/detach")
    async def detach_volumes(sandbox_id: Id, generation: int) -> Versions:
        folder = await host.detach_volumes(sandbox_id, generation)
        return host.describe_detached(sandbox_id, generation, folder)

    @app.put("/v1/sandboxes/{sandbox_id}/volumes")
    async def store_detached(
        sandbox_id: Id, generation: int, order: Versions, tenant: Tenant = None
    ) -> StoredVersions:
        folder = await host.detach_volumes(sandbox_id, generation)
        if folder is None:
            raise ConflictError(Code.STALE_GENERATION, "The sandbox was already removed.")
        return StoredVersions(bytes=await host.snapshots.store_volumes(folder, order.ids, tenant))

    @app.put("/v1/snapshots/{snapshot_id}/volumes")
    async def store_volumes(
        snapshot_id: Id, order: Versions, tenant: Tenant = None
    ) -> StoredVersions:
        folder = host.snapshots.folder_of(snapshot_id)
        return StoredVersions(bytes=await host.snapshots.store_volumes(folder, order.ids, tenant))

    @app.delete("/v1/sandboxes/{sandbox_id}", status_code=204)
    async def remove(sandbox_id: Id, generation: int) -> None:
        await host.remove(sandbox_id, generation)

    @app.post("/v1/sandboxes/{sandbox_id}/guest")
    async def call_guest(sandbox_id: Id, generation: int, request: Request) -> Response:
        """Pass one call to the agent unread, so that new calls need no new worker."""
        call = await request.body()
        return Response(await host.require(sandbox_id, generation).relay(call))

    @app.put("/v1/snapshots/{snapshot_id}")
    async def store(snapshot_id: Id, order: StoreSnapshot, tenant: Tenant = None) -> Stored:
        return await host.snapshots.store(snapshot_id, order.base_object, order.release, tenant)

    @app.post("/v1/snapshots/fetch", status_code=204)
    async def fetch(order: FetchSnapshot, tenant: Tenant = None) -> None:
        async with host.snapshots.fetched(order.source, order.release, tenant):
            pass

    @app.post("/v1/templates/fetch", status_code=204)
    async def fetch_template(release: TemplateVersion, tenant: Tenant = None) -> None:
        await host.snapshots.template_disk(release, tenant)

    @app.post("/v1/decisions", status_code=204)
    async def deliver_decisions() -> None:
        await courier.deliver()

    return app
