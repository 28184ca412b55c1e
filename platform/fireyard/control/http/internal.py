"""The routes that workers and gateways call. They are not part of the public API."""

from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from fireyard.control.http.shared.dependencies import Bearer, TheServices
from fireyard.control.sandboxes.inventory import answer_heartbeat
from fireyard.control.wiring import Services
from fireyard.control.workers.registration import register_worker
from fireyard.model.credentials import CredentialInfo
from fireyard.model.gateway import (
    APPROVALS_PATH,
    CREDENTIALS_PATH,
    DECISIONS_PATH,
    SENT_VALUES_PATH,
    CredentialHeader,
    DecisionBatch,
)
from fireyard.model.history import COMMANDS_ENDED_PATH, CommandsEnded
from fireyard.model.hosts import (
    HEARTBEAT_PATH,
    REGISTER_PATH,
    Heartbeat,
    HeartbeatResponse,
    Registration,
    RegistrationResponse,
)
from fireyard.model.sandboxes import State
from fireyard.model.storage import (
    STORAGE_PATH,
    BeginSave,
    CommitSave,
    Link,
    Located,
    PackLinks,
    ReadPacks,
    SavePlan,
    StorageRequest,
    WritePack,
)
from fireyard.store.egress import decisions
from fireyard.store.lifecycle import sandboxes

RenderRuleWith = Callable[[Services, str, CredentialInfo, str], Awaitable[CredentialHeader]]
"""A `grants.RenderRule` that takes the services as its first argument."""


async def _require_named_host(services: TheServices, bearer: Bearer, host: str) -> None:
    await services.worker_identity.require(bearer.credentials if bearer else "", host)


worker_router = APIRouter(include_in_schema=False)
storage_router = APIRouter(prefix=STORAGE_PATH, include_in_schema=False)


@worker_router.post(REGISTER_PATH)
async def register(
    services: TheServices, bearer: Bearer, registration: Registration
) -> RegistrationResponse:
    """Register a worker, and return its certificates and settings."""
    await _require_named_host(services, bearer, registration.host)
    return await register_worker(
        services.database,
        services.rotation,
        services.worker_ca,
        services.secrets,
        services.settings,
        registration,
    )


@worker_router.post(HEARTBEAT_PATH)
async def heartbeat(
    services: TheServices, bearer: Bearer, heartbeat: Heartbeat
) -> HeartbeatResponse:
    """Record a worker's heartbeat, and reconcile its inventory with the database."""
    await _require_named_host(services, bearer, heartbeat.host)
    are_outdated = await services.rotation.has_outdated_cas(heartbeat)
    response = await answer_heartbeat(services.database, services.executor, heartbeat)
    wait = services.heartbeat_interval.hear(heartbeat.host)
    return response.model_copy(
        update={"authorities_are_outdated": are_outdated, "wait_seconds": wait}
    )


@worker_router.post(DECISIONS_PATH, status_code=204)
async def record_decisions(services: TheServices, bearer: Bearer, batch: DecisionBatch) -> None:
    """Store a batch of a gateway's egress decisions."""
    await _require_named_host(services, bearer, batch.host)
    await decisions.record(services.database, batch)


@worker_router.post(COMMANDS_ENDED_PATH, status_code=204)
async def record_command_ends(services: TheServices, bearer: Bearer, report: CommandsEnded) -> None:
    """Ask a guest how its commands have ended, and log that."""
    await _require_named_host(services, bearer, report.host)
    sandbox = await sandboxes.find(services.database, report.sandbox_id)
    if sandbox and sandbox.host == report.host and sandbox.state != State.DELETED:
        if not sandbox.is_awake:  # The VM may be running before its resume is recorded.
            sandbox = await services.executor.wait_until_idle(sandbox)
        await services.command_log.refresh(sandbox)


@storage_router.post("/locate")
async def locate(services: TheServices, bearer: Bearer, request: StorageRequest) -> Located:
    """Give a worker a link to an object's manifest."""
    await _require_named_host(services, bearer, request.host)
    return await services.host_access.locate(request)


@storage_router.post("/read")
async def read(services: TheServices, bearer: Bearer, request: ReadPacks) -> PackLinks:
    """Give a worker links to an object's packs."""
    await _require_named_host(services, bearer, request.host)
    return await services.host_access.read(request)


@storage_router.post("/begin")
async def begin(services: TheServices, bearer: Bearer, request: BeginSave) -> SavePlan:
    """Tell a worker where to write an object, and which packs it may reuse."""
    await _require_named_host(services, bearer, request.host)
    return await services.host_access.begin(request)


@storage_router.post("/write")
async def write(services: TheServices, bearer: Bearer, request: WritePack) -> Link:
    """Give a worker a link through which to write one pack."""
    await _require_named_host(services, bearer, request.host)
    return await services.host_access.write(request)


@storage_router.post("/commit", status_code=204)
async def commit(services: TheServices, bearer: Bearer, request: CommitSave) -> None:
    """Record that a worker has written an object."""
    await _require_named_host(services, bearer, request.host)
    await services.host_access.commit(request)


def create_gateway_router(render_rule: RenderRuleWith) -> APIRouter:
    """Create the routes from which gateways fetch credentials, values to mask and approvals."""
    router = APIRouter(include_in_schema=False)

    @router.post(CREDENTIALS_PATH)
    async def grant_credentials(services: TheServices, sandbox_id: str, http: Request) -> Response:
        render = partial(render_rule, services)
        return Response(await services.grants.answer_gateway(sandbox_id, await http.body(), render))

    @router.post(SENT_VALUES_PATH)
    async def list_values_to_mask(
        services: TheServices, sandbox_id: str, http: Request
    ) -> Response:
        return Response(await services.grants.list_sent_values(sandbox_id, await http.body()))

    @router.post(APPROVALS_PATH)
    async def poll_approval(services: TheServices, sandbox_id: str, http: Request) -> Response:
        return Response(await services.approvals.answer_gateway(sandbox_id, await http.body()))

    return router
