"""Finding, pausing, changing and killing sandboxes."""

from datetime import UTC, datetime
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Query, Request, Response
from pydantic import AwareDatetime, Field, TypeAdapter

from fireyard.control.builds.access import BUILD_LABEL
from fireyard.control.egress.enforcement import require_within
from fireyard.control.guest.client import read_reply
from fireyard.control.http.e2b import clock, rules
from fireyard.control.http.e2b.dependencies import AccessToken, TheCaller, TheSandbox, find_by_token
from fireyard.control.http.e2b.descriptions import describe, describe_with_tokens
from fireyard.control.http.e2b.names import to_reference
from fireyard.control.http.e2b.network import NetworkChange, to_policy
from fireyard.control.http.e2b.volume_access import VOLUME_LABEL
from fireyard.control.http.e2b.wire import Body, CommaJoined, Json, invalid, items_of, translating
from fireyard.control.http.shared.dependencies import TheServices
from fireyard.control.http.shared.queries import NewestFirstQuery, cursor_after, page
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.model import limits
from fireyard.model.e2b import DEFAULT_TIMEOUT_SECONDS
from fireyard.model.errors import Code, ConflictError
from fireyard.model.fields import Metadata, Model
from fireyard.model.sandboxes import UpdateSandbox
from fireyard.store.e2b import sandboxes
from fireyard.store.lifecycle import sandboxes as native
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

router = APIRouter()

Timeout = Annotated[int, Field(ge=0, le=limits.IDLE_SECONDS)]
Retention = Annotated[int, Field(ge=1, le=10 * limits.IDLE_SECONDS + 30 * 24 * 3600)]

_STATES = ["running", "paused"]
_METADATA: TypeAdapter[dict[str, str]] = TypeAdapter(Metadata)
_Number = Annotated[float, Field(ge=0, lt=2**53)]
_Moment = Annotated[float, Field(ge=0, lt=2**36)]


class NewestFirst(NewestFirstQuery):
    cursor: Annotated[str, Field(pattern=r"^[0-9]{1,17}\.[a-z0-9]{1,64}$")] | None = Field(
        None, alias="nextToken"
    )


class SandboxQuery(NewestFirst):
    state: CommaJoined = []
    metadata: str = ""
    order: Literal["asc", "desc"] = "desc"
    template: str | None = None
    started_after: AwareDatetime | None = Field(None, alias="startedAfter")


class Connect(Body):
    timeout: Timeout = DEFAULT_TIMEOUT_SECONDS
    memory: bool = True
    cpu_count: int | None = None
    memory_mib: int | None = Field(None, alias="memoryMB")


class SetTimeout(Body):
    timeout: Timeout


class SetRetention(Body):
    paused_retention_seconds: Retention | None


class Pause(Body):
    memory: bool = True
    require_healthy_guest: bool = False


class _Sample(Model):
    at: _Moment
    cpu_percent: _Number
    memory_total: _Number
    memory_used: _Number
    memory_cached: _Number
    disk_total: _Number
    disk_used: _Number


class _Usage(Model):
    now: _Moment
    samples: list[_Sample]


@router.get("/v2/sandboxes")
async def list_sandboxes(
    services: TheServices,
    caller: TheCaller,
    query: Annotated[SandboxQuery, Query()],
    response: Response,
) -> list[Json]:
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
    return await describe_with_tokens(services, caller, sandbox)


@router.delete("/sandboxes/{sandbox_id}", status_code=204)
async def kill_sandbox(services: TheServices, caller: TheCaller, sandbox_id: str) -> None:
    await services.deleter.delete(await find_sandbox(services.database, caller, sandbox_id))


@router.post("/sandboxes/{sandbox_id}/connect")
@router.post("/v2/sandboxes/{sandbox_id}/connect")
async def connect_to_sandbox(
    services: TheServices, caller: TheCaller, sandbox: TheSandbox, asked: Connect | None = None
) -> Json:
    asked = asked or Connect()
    for field, wanted, actual in (
        ("cpuCount", asked.cpu_count, sandbox.vcpus),
        ("memoryMB", asked.memory_mib, sandbox.memory_mib),
    ):
        if wanted not in (None, actual):
            raise invalid(field, f"Fireyard does not resize a sandbox. This one has {actual}")
    resumed = await clock.resume(services, sandbox, asked.timeout, from_disk=not asked.memory)
    return await describe_with_tokens(services, caller, resumed)


@router.post("/sandboxes/{sandbox_id}/timeout", status_code=204)
async def set_timeout(services: TheServices, sandbox: TheSandbox, asked: SetTimeout) -> None:
    await clock.set_timeout(services, sandbox, asked.timeout)


@router.put("/sandboxes/{sandbox_id}/paused-retention", status_code=204)
async def set_retention(services: TheServices, sandbox: TheSandbox, asked: SetRetention) -> None:
    _require_terms(sandbox, "pausedRetentionSeconds")
    seconds = asked.paused_retention_seconds
    await sandboxes.amend_terms(services.database, sandbox.id, paused_retention=seconds)


@router.post("/sandboxes/{sandbox_id}/pause", status_code=204)
async def pause_sandbox(
    services: TheServices, sandbox: TheSandbox, asked: Pause | None = None
) -> None:
    asked, was_paused = asked or Pause(), clock.is_paused(sandbox)
    if not asked.memory:
        _require_terms(sandbox, "memory")
    if asked.require_healthy_guest and not was_paused:
        await services.guests.client_for(sandbox).call_if_awake("ping")
    await clock.pause(services, sandbox, keeps_memory=asked.memory)
    if sandbox.has_lapsed or (was_paused and sandbox.e2b is None):
        raise ConflictError(Code.SANDBOX_ASLEEP, f"Sandbox {sandbox.id} is already paused.")


@router.put("/sandboxes/{sandbox_id}/network", status_code=204)
async def change_network(services: TheServices, sandbox: TheSandbox, asked: NetworkChange) -> None:
    network = to_policy(asked, asked.allow_internet_access, sandbox.network_ceiling)
    require_within(sandbox.network_ceiling, network.policy, "network")
    headers = await rules.seal(services, rules.headers_of(asked.rules))
    async with services.database.transaction() as together:
        changed = await native.update(together, sandbox.id, UpdateSandbox(network=network))
        await rules.replace(together, clock.unless_deleted(sandbox, changed), headers)
        await sandboxes.amend_terms(
            together,
            sandbox.id,
            allows_internet=asked.allow_internet_access,
            allow_out=asked.allow_out,
            deny_out=asked.deny_out,
        )
    # One that is resuming is doing so with the old settings.
    latest = await services.executor.wait_until_idle(await services.executor.get(sandbox.id))
    await services.egress.enforce(latest)


@router.get("/sandboxes/{sandbox_id}/metrics")
async def list_metrics(
    services: TheServices, sandbox: TheSandbox, start: int = 0, end: int | None = None
) -> list[Json]:
    """They are the guest's own word, and a paused one has nothing to say."""
    guest = services.guests.client_for(sandbox)
    reply = None if clock.is_paused(sandbox) else await guest.call_if_awake("machine.usage")
    if reply is None:
        return []
    usage, now = read_reply(_Usage, reply), datetime.now(UTC).timestamp()
    timed = [(int(now - max(usage.now - sample.at, 0)), sample) for sample in usage.samples]
    return [
        {
            "timestamp": datetime.fromtimestamp(at, UTC),
            "timestampUnix": at,
            "cpuCount": sandbox.vcpus,
            "cpuUsedPct": sample.cpu_percent,
            "memUsed": int(sample.memory_used),
            "memTotal": int(sample.memory_total),
            "memCache": int(sample.memory_cached),
            "diskUsed": int(sample.disk_used),
            "diskTotal": int(sample.disk_total),
        }
        for at, sample in timed
        if max(start, 0) <= at <= (now if end is None else end)
    ]


@router.get("/health", status_code=204)
async def check_health(services: TheServices, http: Request, token: AccessToken = "") -> None:
    _, sandbox = await find_by_token(services, http, token)
    if clock.is_paused(sandbox) and not sandbox.has_lapsed:
        raise ConflictError(Code.SANDBOX_ASLEEP, f"Sandbox {sandbox.id} is {sandbox.state}.")
    await (await clock.reach(services, sandbox)).call("ping")


def _require_terms(sandbox: SandboxRow, field: str) -> None:
    if sandbox.e2b is None:
        raise invalid(field, "this is only for a sandbox that was made through E2B's API")
