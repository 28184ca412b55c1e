"""Routes that list, connect to, pause and kill sandboxes, and change their timeouts."""

from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Query, Response
from pydantic import AwareDatetime, Field, TypeAdapter

from fireyard.control.http.e2b.common import timeouts
from fireyard.control.http.e2b.common.dependencies import TheCaller, TheSandbox
from fireyard.control.http.e2b.common.wire import (
    Body,
    CommaJoined,
    Json,
    invalid,
    items_of,
    translating,
)
from fireyard.control.http.e2b.sandboxes.descriptions import describe, describe_with_tokens
from fireyard.control.http.e2b.templates.names import to_reference
from fireyard.control.http.e2b.volumes.access import VOLUME_LABEL
from fireyard.control.http.shared.dependencies import TheServices
from fireyard.control.http.shared.queries import NewestFirstQuery, cursor_after, page
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.model import limits
from fireyard.model.builds import BUILD_LABEL
from fireyard.model.e2b import DEFAULT_TIMEOUT_SECONDS
from fireyard.model.errors import Code, ConflictError
from fireyard.model.fields import Metadata
from fireyard.model.guest_protocol.machine import Ping
from fireyard.store.e2b import sandboxes
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

router = APIRouter()

Timeout = Annotated[int, Field(ge=0, le=limits.IDLE_SECONDS)]
Retention = Annotated[int, Field(ge=1, le=10 * limits.IDLE_SECONDS + 30 * 24 * 3600)]

_STATES = ["running", "paused"]
_METADATA: TypeAdapter[dict[str, str]] = TypeAdapter(Metadata)


class NewestFirst(NewestFirstQuery):
    """Newest-first pagination, with E2B's name for the cursor."""

    cursor: Annotated[str, Field(pattern=r"^[0-9]{1,17}\.[a-z0-9]{1,64}$")] | None = Field(
        None, alias="nextToken"
    )


class SandboxQuery(NewestFirst):
    """The filters for listing sandboxes."""

    state: CommaJoined = []
    metadata: str = ""
    order: Literal["asc", "desc"] = "desc"
    template: str | None = None
    started_after: AwareDatetime | None = Field(None, alias="startedAfter")


class Connect(Body):
    """A request to connect to a sandbox."""

    timeout: Timeout = DEFAULT_TIMEOUT_SECONDS
    memory: bool = True
    cpu_count: int | None = None
    memory_mib: int | None = Field(None, alias="memoryMB")


class SetTimeout(Body):
    """A sandbox's new timeout, in seconds from now."""

    timeout: Timeout


class SetRetention(Body):
    """How long to keep a paused sandbox."""

    paused_retention_seconds: Retention | None


class Pause(Body):
    """A request to pause a sandbox."""

    memory: bool = True
    require_healthy_guest: bool = False


@router.get("/v2/sandboxes")
async def list_sandboxes(
    services: TheServices,
    caller: TheCaller,
    query: Annotated[SandboxQuery, Query()],
    response: Response,
) -> list[Json]:
    """List sandboxes, except those that the platform runs for builds and volume access."""
    if set(query.state) - set(_STATES):
        raise invalid("state", "give `running`, `paused` or both")
    # Clients escape each name and value, and then the whole.
    pairs = {unquote(k): unquote(v) for k, v in parse_qsl(query.metadata, keep_blank_values=True)}
    with translating("metadata"):
        metadata = _METADATA.validate_python(pairs)
    wanted = sandboxes.Filter(
        states=query.state or _STATES,
        metadata=metadata,
        hidden_labels=[BUILD_LABEL, VOLUME_LABEL],
        template=to_reference(query.template, "template") if query.template else None,
        started_after=query.started_after,
        is_oldest_first=query.order == "asc",
    )
    cursor = query.before if query.cursor else None
    found = await sandboxes.list_visible(services.database, caller, wanted, cursor, query.limit + 1)
    listed = page(found, query.limit, lambda last: cursor_after(last.created_at, last.id))
    return [describe(services, sandbox) for sandbox in items_of(listed, response)]


@router.get("/sandboxes/{sandbox_id}")
async def show_sandbox(services: TheServices, caller: TheCaller, sandbox: TheSandbox) -> Json:
    """Get a sandbox, with its access tokens."""
    return await describe_with_tokens(services, caller, sandbox)


@router.delete("/sandboxes/{sandbox_id}", status_code=204)
async def kill_sandbox(services: TheServices, caller: TheCaller, sandbox_id: str) -> None:
    """Delete a sandbox."""
    await services.deleter.delete(await find_sandbox(services.database, caller, sandbox_id))


@router.post("/sandboxes/{sandbox_id}/connect")
@router.post("/v2/sandboxes/{sandbox_id}/connect")
async def connect_to_sandbox(
    services: TheServices, caller: TheCaller, sandbox: TheSandbox, body: Connect | None = None
) -> Json:
    """Resume a sandbox if it is paused, extend its timeout, and return its access tokens."""
    body = body or Connect()
    for field, wanted, actual in (
        ("cpuCount", body.cpu_count, sandbox.vcpus),
        ("memoryMB", body.memory_mib, sandbox.memory_mib),
    ):
        if wanted not in (None, actual):
            raise invalid(field, f"Fireyard does not resize a sandbox. This one has {actual}")
    resumed = await timeouts.resume(services, sandbox, body.timeout, from_disk=not body.memory)
    return await describe_with_tokens(services, caller, resumed)


@router.post("/sandboxes/{sandbox_id}/timeout", status_code=204)
async def set_timeout(services: TheServices, sandbox: TheSandbox, body: SetTimeout) -> None:
    """Set a sandbox's timeout."""
    await timeouts.set_timeout(services, sandbox, body.timeout)


@router.put("/sandboxes/{sandbox_id}/paused-retention", status_code=204)
async def set_retention(services: TheServices, sandbox: TheSandbox, body: SetRetention) -> None:
    """Set how long a sandbox is kept while it is paused."""
    _require_e2b_sandbox(sandbox, "pausedRetentionSeconds")
    seconds = body.paused_retention_seconds
    await sandboxes.update_settings(services.database, sandbox.id, paused_retention=seconds)


@router.post("/sandboxes/{sandbox_id}/pause", status_code=204)
async def pause_sandbox(
    services: TheServices, sandbox: TheSandbox, body: Pause | None = None
) -> None:
    """Pause a sandbox. The response is 409 if the sandbox is already paused."""
    body, was_paused = body or Pause(), timeouts.is_paused(sandbox)
    if not body.memory:
        _require_e2b_sandbox(sandbox, "memory")
    if body.require_healthy_guest and not was_paused:
        await services.guests.client_for(sandbox).call_if_awake(Ping())
    await timeouts.pause(services, sandbox, keeps_memory=body.memory)
    if sandbox.has_timed_out or (was_paused and sandbox.e2b is None):
        raise ConflictError(Code.SANDBOX_ASLEEP, f"Sandbox {sandbox.id} is already paused.")


def _require_e2b_sandbox(sandbox: SandboxRow, field: str) -> None:
    if sandbox.e2b is None:
        raise invalid(field, "this option needs a sandbox that was created through E2B's API")
