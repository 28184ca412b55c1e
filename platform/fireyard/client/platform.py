from collections.abc import AsyncGenerator, Mapping, Sequence
from datetime import datetime
from typing import TypedDict, Unpack

from fireyard.client.credentials import AsyncCredentials
from fireyard.client.fleet import AsyncFleet, AsyncPools
from fireyard.client.network import OrganisationNetworkOptions
from fireyard.client.templates import AsyncTemplates
from fireyard.client.transport import DEFAULT_RETRY_SECONDS, Call, Transport, segment
from fireyard.client.volumes import AsyncVolumes
from fireyard.model.hosts import Fenced, HostInfo, SnapshotGroup
from fireyard.model.network import EgressDecision
from fireyard.model.records import AuditEntry, SandboxEvent, Usage
from fireyard.model.sandboxes import HostedSandbox, SandboxInfo
from fireyard.model.snapshots import CheckpointInfo
from fireyard.model.tenancy import (
    DEFAULT_PROJECT,
    ApiKey,
    Identity,
    NewApiKey,
    Organisation,
    Project,
    Role,
)


class QuotaOptions(TypedDict, total=False):
    """None means no limit."""

    max_sandboxes: int | None
    max_vcpus: int | None
    max_memory_mib: int | None
    max_stored_mib: int | None
    requests_per_second: int | None


class AsyncClient:
    """A platform and a key for it.

    They default to FIREYARD_URL and FIREYARD_API_KEY, and then to the platform on this machine.
    A request that meets a busy or absent server is retried for up to `retry_seconds`.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
    ) -> None:
        self.transport = Transport(url, api_key, retry_seconds)
        self.credentials = AsyncCredentials(self.transport)
        self.fleet = AsyncFleet(self.transport)
        self.pools = AsyncPools(self.transport)
        self.templates = AsyncTemplates(self.transport)
        self.volumes = AsyncVolumes(self.transport)

    def list_sandboxes(
        self, *, states: Sequence[str] = (), metadata: Mapping[str, str] | None = None
    ) -> AsyncGenerator[SandboxInfo, None]:
        """Newest first. Deleted sandboxes are left out unless `states` asks for them."""
        pairs = [f"{name}={value}" for name, value in (metadata or {}).items()]
        return self.transport.each(SandboxInfo, "/v1/sandboxes", state=states, metadata=pairs)

    def list_egress(
        self, sandbox_id: str, *, allowed: bool | None = None
    ) -> AsyncGenerator[EgressDecision, None]:
        """Like `Sandbox.egress`, and works for one that was deleted too."""
        path = f"/v1/sandboxes/{segment(sandbox_id)}/egress"
        return self.transport.each(EgressDecision, path, allowed=allowed)

    def list_events(self, sandbox_id: str) -> AsyncGenerator[SandboxEvent, None]:
        """Like `Sandbox.events`, and works for one that was deleted too."""
        return self.transport.each(SandboxEvent, f"/v1/sandboxes/{segment(sandbox_id)}/events")

    async def quarantine(self, sandbox_id: str, reason: str) -> SandboxInfo:
        """Cut its network, pause it and keep it as evidence. For admins and operators."""
        path = f"/v1/sandboxes/{segment(sandbox_id)}/quarantine"
        return await self.transport.fetch(SandboxInfo, Call("POST", path, json={"reason": reason}))

    async def release(self, sandbox_id: str) -> SandboxInfo:
        """End a quarantine."""
        call = Call("DELETE", f"/v1/sandboxes/{segment(sandbox_id)}/quarantine")
        return await self.transport.fetch(SandboxInfo, call)

    def list_audit(self, *, key: str | None = None) -> AsyncGenerator[AuditEntry, None]:
        """Newest first. `key` is a key's id."""
        return self.transport.each(AuditEntry, "/v1/audit", key=key)

    async def usage(
        self,
        organisation: str | None = None,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Usage:
        """A time with no zone is this machine's."""
        times = {"since": since, "until": until}
        query = {name: time and time.astimezone().isoformat() for name, time in times.items()}
        call = Call("GET", "/v1/usage", query={"organisation": organisation, **query})
        return await self.transport.fetch(Usage, call)

    def list_checkpoints(
        self, *, sandbox: str | None = None
    ) -> AsyncGenerator[CheckpointInfo, None]:
        """Newest first."""
        return self.transport.each(CheckpointInfo, "/v1/checkpoints", sandbox=sandbox)

    async def get_checkpoint(self, id_or_name: str) -> CheckpointInfo:
        call = Call("GET", f"/v1/checkpoints/{segment(id_or_name)}")
        return await self.transport.fetch(CheckpointInfo, call)

    async def delete_checkpoint(self, id_or_name: str) -> None:
        await self.transport.send(Call("DELETE", f"/v1/checkpoints/{segment(id_or_name)}"))

    async def fence_host(self, name: str) -> Fenced:
        """Declare that nothing runs on a silent host, so that its sandboxes may run elsewhere."""
        return await self.transport.fetch(Fenced, Call("POST", f"/v1/hosts/{segment(name)}/fence"))

    def list_snapshot_groups(self) -> AsyncGenerator[SnapshotGroup, None]:
        return self.transport.each(SnapshotGroup, "/v1/snapshot-groups")

    def list_hosts(self) -> AsyncGenerator[HostInfo, None]:
        return self.transport.each(HostInfo, "/v1/hosts")

    def list_hosted(self, host: str) -> AsyncGenerator[HostedSandbox, None]:
        """The sandboxes on a host, of every organisation."""
        return self.transport.each(HostedSandbox, f"/v1/hosts/{segment(host)}/sandboxes")

    async def discard_unknown_vm(self, host: str, vm_id: str) -> None:
        """End a VM that the database has no record of, and remove its disk."""
        path = f"/v1/hosts/{segment(host)}/unknown-vms/{segment(vm_id)}"
        await self.transport.send(Call("DELETE", path))

    async def identity(self) -> Identity:
        return await self.transport.fetch(Identity, Call("GET", "/v1/identity"))

    async def create_key(
        self,
        name: str,
        *,
        role: Role = "user",
        project: str = DEFAULT_PROJECT,
        organisation: str | None = None,
    ) -> NewApiKey:
        body = {"name": name, "role": role, "project": project, "organisation": organisation}
        return await self.transport.fetch(NewApiKey, _creation("/v1/keys", body))

    def list_keys(self, *, organisation: str | None = None) -> AsyncGenerator[ApiKey, None]:
        return self.transport.each(ApiKey, "/v1/keys", organisation=organisation)

    async def revoke_key(self, key_id: str) -> ApiKey:
        """Revoke an API key, and return its record. `key_id` is the key's id or its value."""
        call = Call("POST", "/v1/keys/revoke", json={"key": key_id})
        return await self.transport.fetch(ApiKey, call)

    async def create_project(self, name: str, *, organisation: str | None = None) -> Project:
        body = {"name": name, "organisation": organisation}
        return await self.transport.fetch(Project, _creation("/v1/projects", body))

    def list_projects(self, *, organisation: str | None = None) -> AsyncGenerator[Project, None]:
        return self.transport.each(Project, "/v1/projects", organisation=organisation)

    async def create_organisation(self, name: str, **quota: Unpack[QuotaOptions]) -> Organisation:
        call = _creation("/v1/organisations", {"name": name, **quota})
        return await self.transport.fetch(Organisation, call)

    def list_organisations(self) -> AsyncGenerator[Organisation, None]:
        return self.transport.each(Organisation, "/v1/organisations")

    async def get_organisation(self, name: str) -> Organisation:
        call = Call("GET", f"/v1/organisations/{segment(name)}")
        return await self.transport.fetch(Organisation, call)

    async def set_quota(self, name: str, **quota: Unpack[QuotaOptions]) -> Organisation:
        """Change the limits that are given, and leave the rest."""
        call = Call("PATCH", f"/v1/organisations/{segment(name)}", json=quota)
        return await self.transport.fetch(Organisation, call)

    async def set_network(
        self, name: str, **policies: Unpack[OrganisationNetworkOptions]
    ) -> Organisation:
        """Change an organisation's default network policy, its ceiling, or both."""
        call = Call("PATCH", f"/v1/organisations/{segment(name)}/network", json=policies)
        return await self.transport.fetch(Organisation, call)


def _creation(path: str, body: Mapping[str, object]) -> Call:
    return Call("POST", path, json=body, is_repeatable=False)
