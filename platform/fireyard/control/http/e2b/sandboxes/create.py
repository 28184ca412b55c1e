"""Routes that create sandboxes from a template or a snapshot, or by forking."""

import asyncio
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from fireyard.control.http.e2b.common import timeouts
from fireyard.control.http.e2b.common.dependencies import TheCaller, TheSandbox
from fireyard.control.http.e2b.common.wire import (
    AnyCaseName,
    Body,
    Json,
    Unsupported,
    invalid,
    translating,
)
from fireyard.control.http.e2b.network import header_rules
from fireyard.control.http.e2b.network.policy import NetworkOptions, to_policy
from fireyard.control.http.e2b.sandboxes.descriptions import describe_with_tokens
from fireyard.control.http.e2b.sandboxes.routes import Retention, Timeout
from fireyard.control.http.e2b.templates.names import find_source
from fireyard.control.http.shared.dependencies import IdempotencyKey, TheServices
from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.e2b import DEFAULT_TIMEOUT_SECONDS, E2bSettings
from fireyard.model.errors import FireyardError
from fireyard.model.fields import Environment, Metadata
from fireyard.model.guest_protocol.machine import MachineUsage
from fireyard.model.sandboxes import CreateSandbox, ForkSandbox, MemoryMib, SetIdle, Vcpus
from fireyard.model.volumes import MountVolume
from fireyard.store.e2b import sandboxes
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller

router = APIRouter()

# The timeout starts once the sandbox is ready. This lifetime cleans up if the request dies first.
_STARTING_SECONDS = 3600
_FORK_TIMEOUT_SECONDS = 15


class _AutoResume(Body):
    enabled: bool


class _Mount(Body):
    name: AnyCaseName
    path: str


class NewSandbox(Body):
    """A request to create a sandbox."""

    template: str = Field(alias="templateID", max_length=255)
    timeout: Timeout = DEFAULT_TIMEOUT_SECONDS
    cpu_count: Vcpus | None = None
    memory_mib: MemoryMib | None = Field(None, alias="memoryMB")
    metadata: Metadata = {}
    env_vars: Environment = {}
    volume_mounts: list[_Mount] = []
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: _AutoResume | None = None
    paused_retention_seconds: Retention | None = None
    allow_internet_access: bool = Field(True, alias="allow_internet_access")
    network: NetworkOptions = NetworkOptions()
    secure: bool = Field(True, description="Ignored: every sandbox requires its access token.")
    mcp: Unsupported = None
    iam: Unsupported = None

    @property
    def settings(self) -> E2bSettings:
        """The E2B settings to store with the sandbox."""
        wakes = self.auto_resume is not None and self.auto_resume.enabled
        boots = self.auto_pause and not self.auto_pause_memory
        if wakes and boots:
            raise invalid("autoResume", "traffic cannot resume a pause that keeps no memory")
        return E2bSettings(
            timeout=max(self.timeout, DEFAULT_TIMEOUT_SECONDS),
            pauses=self.auto_pause,
            wakes=wakes,
            paused_retention=self.paused_retention_seconds,
            boots_after_timeout=boots,
            boots=boots,
            is_public=self.network.allow_public_traffic is not False,
            host_mask=self.network.mask_request_host,
            allows_internet=self.allow_internet_access,
            allow_out=self.network.allow_out,
            deny_out=self.network.deny_out,
        )


class Fork(Body):
    """A request to fork a sandbox."""

    count: Annotated[int, Field(ge=1, le=limits.FORK_CHILDREN)] = 1
    timeout: Timeout = _FORK_TIMEOUT_SECONDS


@router.post("/sandboxes", status_code=201)
@router.post("/v2/sandboxes", status_code=201)
async def create_sandbox(
    services: TheServices, caller: TheCaller, body: NewSandbox, key: IdempotencyKey = None
) -> Json:
    """Create a sandbox from a template or a snapshot."""
    settings = body.settings
    network = to_policy(body.network, body.allow_internet_access, caller.network_ceiling)
    headers = await header_rules.encrypt(services, header_rules.headers_of(body.network.rules))
    source = await find_source(services, caller, body.template)
    with translating():
        request = CreateSandbox(
            **source,
            vcpus=body.cpu_count,
            memory_mib=body.memory_mib,
            env=body.env_vars,
            metadata=body.metadata,
            network=network,
            volumes=[MountVolume(**vars(mount)) for mount in body.volume_mounts],
            idle=SetIdle(suspend_after=None),
            lifetime=_STARTING_SECONDS,
        )
    sandbox = await services.creator.create(caller, request, key)
    if sandbox.e2b is None:  # Otherwise this request is a repeat.
        try:
            sandbox = await _apply_e2b_settings(
                services, caller, sandbox, settings, body.timeout, headers
            )
        except FireyardError:
            await services.deleter.delete(sandbox)
            raise
    return await describe_with_tokens(services, caller, sandbox)


@router.post("/sandboxes/{sandbox_id}/fork", status_code=201)
async def fork_sandbox(
    services: TheServices,
    caller: TheCaller,
    parent: TheSandbox,
    body: Fork | None = None,
    key: IdempotencyKey = None,
) -> list[Json]:
    """Fork a sandbox. Either every child is created, or none is."""
    body = body or Fork()
    headers = await header_rules.read_headers(services, parent)
    encrypted = [await header_rules.encrypt(services, headers) for _ in range(body.count)]
    children = await services.forks.fork(parent, ForkSandbox(count=body.count), key, caller.id)
    settings = parent.e2b or E2bSettings(is_public=False)
    settings = settings.model_copy(update={"boots": settings.boots_after_timeout})
    try:
        children = [
            await _apply_e2b_settings(services, caller, child, settings, body.timeout, own)
            for child, own in zip(children, encrypted, strict=True)
        ]
    except FireyardError:
        await asyncio.gather(*map(services.deleter.delete, children))
        raise
    return [{"sandbox": await describe_with_tokens(services, caller, child)} for child in children]


async def _apply_e2b_settings(
    services: Services,
    caller: Caller,
    sandbox: SandboxRow,
    settings: E2bSettings,
    timeout: int,
    headers: list[header_rules.EncryptedHeader],
) -> SandboxRow:
    if headers:
        async with services.database.transaction() as transaction:
            await sandboxes.update_settings(transaction, sandbox.id)
            await header_rules.replace(transaction, sandbox, headers, caller.id)
        await services.egress.require_in_force(await services.executor.get(sandbox.id))
    changed = await sandboxes.set_settings(services.database, sandbox.id, settings, timeout)
    sandbox = timeouts.require_not_deleted(sandbox, changed)
    # The agent starts sampling usage when it first gets this call.
    services.background.start(services.guests.client_for(sandbox).call_if_awake(MachineUsage()))
    return sandbox
