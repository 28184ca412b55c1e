"""The client: a connection to a platform, and the calls that need no sandbox object."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from datetime import datetime
from typing import TypedDict, Unpack

from fireyard.client.approvals import AsyncApprovals
from fireyard.client.credentials import AsyncCredentials
from fireyard.client.event_feed import follow_feed
from fireyard.client.fleet import AsyncFleet, AsyncPools
from fireyard.client.incidents import AsyncIncidents
from fireyard.client.network import OrganisationNetworkOptions
from fireyard.client.periods import period
from fireyard.client.templates import AsyncTemplates
from fireyard.client.transport import DEFAULT_RETRY_SECONDS, Call, Transport, segment
from fireyard.client.volumes import AsyncVolumes
from fireyard.model.hosts import Fenced, HostInfo, SnapshotGroup
from fireyard.model.load import DEFAULT_LOAD_SECONDS, SandboxMetrics
from fireyard.model.network import EgressDecision, NetworkPolicy
from fireyard.model.records import AuditEntry, FeedEvent, SandboxEvent, Usage
from fireyard.model.sandboxes import Deletion, HostedSandbox, SandboxInfo
from fireyard.model.snapshots import CheckpointInfo
from fireyard.model.storage import StorageCheck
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
    """An organisation's limits. None means no limit."""

    max_sandboxes: int | None
    """The limit on sandboxes that are creating, running or paused."""
    max_vcpus: int | None
    """The limit on those sandboxes' vCPUs."""
    max_memory_mib: int | None
    """The limit on those sandboxes' memory."""
    max_stored_mib: int | None
    """The limit on stored snapshots, volumes, templates, cached build steps and uploads."""
    requests_per_second: int | None
    """The rate limit, for all the organisation's keys together."""


class AsyncClient:
    """A connection to a Fireyard platform. A client does not need to be closed.

    `url` and `api_key` default to FIREYARD_URL and FIREYARD_API_KEY, and then to the platform that
    `fireyard up` started on this machine. If the server is busy or unreachable, a request is
    retried for up to `retry_seconds`.

    More calls are grouped under the attributes `templates`, `volumes`, `credentials`, `pools`,
    `fleet` and `incidents`. A method that needs an admin's or an operator's key raises
    `ForbiddenError` for any other key.

    Raises `AuthenticationError` (`not_configured`) if no URL and key are found.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
    ) -> None:
        self.transport = Transport(url, api_key, retry_seconds)
        self.approvals = AsyncApprovals(self.transport)
        """Requests that are waiting for a person's answer."""
        self.credentials = AsyncCredentials(self.transport)
        self.fleet = AsyncFleet(self.transport)
        self.incidents = AsyncIncidents(self.transport)
        self.pools = AsyncPools(self.transport)
        self.templates = AsyncTemplates(self.transport)
        self.volumes = AsyncVolumes(self.transport)

    def list_sandboxes(
        self, *, states: Sequence[str] = (), metadata: Mapping[str, str] | None = None
    ) -> AsyncGenerator[SandboxInfo, None]:
        """Yield the sandboxes that the key can see, newest first.

        `states` keeps only sandboxes in those states; deleted sandboxes are listed only if `states`
        includes `"deleted"`. `metadata` keeps only sandboxes that have all those pairs.
        """
        pairs = [f"{name}={value}" for name, value in (metadata or {}).items()]
        return self.transport.each(SandboxInfo, "/v1/sandboxes", state=states, metadata=pairs)

    async def delete_sandboxes(self, *, metadata: Mapping[str, str]) -> list[Deletion]:
        """Delete every sandbox of the key's own project that has all these `metadata` pairs.

        A sandbox that cannot be deleted does not stop the others. Check each result's `error`.
        """
        pairs = [f"{name}={value}" for name, value in metadata.items()]
        pages = self.transport.each(Deletion, "/v1/sandboxes", "DELETE", metadata=pairs)
        return [deletion async for deletion in pages]

    def list_egress(
        self, sandbox_id: str, *, allowed: bool | None = None
    ) -> AsyncGenerator[EgressDecision, None]:
        """Yield a sandbox's egress decisions, like `Sandbox.egress`, even after its deletion."""
        path = f"/v1/sandboxes/{segment(sandbox_id)}/egress"
        return self.transport.each(EgressDecision, path, allowed=allowed)

    async def suggest_network(self, sandbox_id: str) -> NetworkPolicy:
        """Return the smallest policy that would have allowed all that a sandbox has tried."""
        call = Call("GET", f"/v1/sandboxes/{segment(sandbox_id)}/egress/suggestion")
        return await self.transport.fetch(NetworkPolicy, call)

    def list_events(self, sandbox_id: str) -> AsyncGenerator[SandboxEvent, None]:
        """Yield a sandbox's history, newest first, even after its deletion."""
        return self.transport.each(SandboxEvent, f"/v1/sandboxes/{segment(sandbox_id)}/events")

    def events(
        self,
        *,
        cursor: str | None = None,
        since: datetime | None = None,
        follow: bool = True,
        sandbox: str | None = None,
        all_organisations: bool = False,
    ) -> AsyncGenerator[FeedEvent, None]:
        """Yield the lifecycle events of the sandboxes that the key can see, as they happen.

        The events start after an earlier event's `cursor`, or at the time `since`, or else when
        iteration starts. A lost connection is resumed with no gap and no repeat. `follow=False`
        stops at the present. `all_organisations` needs an operator's key.

        Raises `ConflictError` (`cursor_expired`) if events after `cursor` have been deleted.
        """
        query = {"cursor": cursor, "follow": follow, "sandbox": sandbox, "all": all_organisations}
        return follow_feed(self.transport, {**query, **period(since)})

    async def get_metrics(
        self, sandbox_id: str, *, seconds: int = DEFAULT_LOAD_SECONDS
    ) -> SandboxMetrics:
        """Return what a sandbox uses now, like `Sandbox.metrics`. An operator can name any id."""
        call = Call("GET", f"/v1/sandboxes/{segment(sandbox_id)}/metrics", {"seconds": seconds})
        return await self.transport.fetch(SandboxMetrics, call)

    async def quarantine(self, sandbox_id: str, reason: str) -> SandboxInfo:
        """Cut a sandbox's network, pause the sandbox, and save a checkpoint as evidence.

        Until `release`, the sandbox cannot be resumed, forked, changed or deleted. Its owner can
        read `reason`. Needs an admin's or an operator's key.
        """
        path = f"/v1/sandboxes/{segment(sandbox_id)}/quarantine"
        return await self.transport.fetch(SandboxInfo, Call("POST", path, json={"reason": reason}))

    async def release(self, sandbox_id: str) -> SandboxInfo:
        """Lift a sandbox's quarantine.

        Raises `ForbiddenError` if an operator imposed the quarantine and the key is not an
        operator's.
        """
        call = Call("DELETE", f"/v1/sandboxes/{segment(sandbox_id)}/quarantine")
        return await self.transport.fetch(SandboxInfo, call)

    def list_audit(self, *, key: str | None = None) -> AsyncGenerator[AuditEntry, None]:
        """Yield the audit log, newest first. Needs an admin's key.

        `key` keeps only the entries of the API key with that id.
        """
        return self.transport.each(AuditEntry, "/v1/audit", key=key)

    async def usage(
        self,
        organisation: str | None = None,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Usage:
        """Return an organisation's usage between two times. A naive time is local time.

        Needs an admin's key, or an operator's key to name another `organisation`.
        """
        call = Call("GET", "/v1/usage", {"organisation": organisation, **period(since, until)})
        return await self.transport.fetch(Usage, call)

    def list_usage(
        self, *, since: datetime | None = None, until: datetime | None = None
    ) -> AsyncGenerator[Usage, None]:
        """Yield every organisation's usage between two times. Needs an operator's key."""
        return self.transport.each(Usage, "/v1/usage/organisations", **period(since, until))

    def list_checkpoints(
        self, *, sandbox: str | None = None
    ) -> AsyncGenerator[CheckpointInfo, None]:
        """Yield checkpoints, newest first. `sandbox` keeps only that sandbox's checkpoints."""
        return self.transport.each(CheckpointInfo, "/v1/checkpoints", sandbox=sandbox)

    async def get_checkpoint(self, id_or_name: str) -> CheckpointInfo:
        """Return a checkpoint, by its id or by a name that is unique in the project.

        Raises `NotFoundError` if there is no such checkpoint.
        """
        call = Call("GET", f"/v1/checkpoints/{segment(id_or_name)}")
        return await self.transport.fetch(CheckpointInfo, call)

    async def delete_checkpoint(self, id_or_name: str) -> None:
        """Delete a checkpoint. Sandboxes that were created from it are not affected.

        Raises `ConflictError` if the checkpoint's sandbox is quarantined.
        """
        await self.transport.send(Call("DELETE", f"/v1/checkpoints/{segment(id_or_name)}"))

    async def fence_host(self, name: str) -> Fenced:
        """Declare an unresponsive host dead, so that its sandboxes can be recovered elsewhere.

        The sandboxes become `failed`. Confirm that the host is off first, or two copies of a
        sandbox may run. Needs an operator's key.

        Raises `ConflictError` (`host_is_alive`) if the host still sends heartbeats.
        """
        return await self.transport.fetch(Fenced, Call("POST", f"/v1/hosts/{segment(name)}/fence"))

    def list_snapshot_groups(self) -> AsyncGenerator[SnapshotGroup, None]:
        """Yield each kind of host that stored snapshots need. Needs an operator's key."""
        return self.transport.each(SnapshotGroup, "/v1/snapshot-groups")

    async def verify_storage(self, *, quick: bool = False) -> StorageCheck:
        """Check that every stored object exists and is intact. Needs an operator's key.

        This reads every object. `quick` reads only those whose size or version has changed.
        """
        pages: list[StorageCheck] = []
        after: str | None = ""
        while after is not None:
            call = Call("GET", "/v1/storage/check", query={"after": after, "quick": quick})
            pages.append(await self.transport.fetch(StorageCheck, call))
            after = pages[-1].next
        return StorageCheck(
            objects=sum(page.objects for page in pages),
            bytes=sum(page.bytes for page in pages),
            damage=[damage for page in pages for damage in page.damage],
            next=None,
        )

    def list_hosts(self) -> AsyncGenerator[HostInfo, None]:
        """Yield every host. Needs an operator's key."""
        return self.transport.each(HostInfo, "/v1/hosts")

    def list_hosted(self, host: str) -> AsyncGenerator[HostedSandbox, None]:
        """Yield every organisation's sandboxes on one host. Needs an operator's key."""
        return self.transport.each(HostedSandbox, f"/v1/hosts/{segment(host)}/sandboxes")

    async def discard_unknown_vm(self, host: str, vm_id: str) -> None:
        """Destroy a VM that the database has no record of, and delete its disk permanently.

        `HostInfo.unknown_vms` lists such VMs. Needs an operator's key.
        """
        path = f"/v1/hosts/{segment(host)}/unknown-vms/{segment(vm_id)}"
        await self.transport.send(Call("DELETE", path))

    async def identity(self) -> Identity:
        """Return the record of this client's API key: its role, project and organisation."""
        return await self.transport.fetch(Identity, Call("GET", "/v1/identity"))

    async def create_key(
        self,
        name: str,
        *,
        role: Role = "user",
        can_approve: bool = False,
        project: str = DEFAULT_PROJECT,
        organisation: str | None = None,
    ) -> NewApiKey:
        """Create an API key. The result's `key` is returned only this once.

        `can_approve` lets a user key answer approvals, which an admin key always can.

        Needs an admin's key, or an operator's key to name another `organisation`. After an
        `UnavailableError`, check `list_keys`: the key may have been created.
        """
        owner = {"project": project, "organisation": organisation}
        body = {"name": name, "role": role, "can_approve": can_approve, **owner}
        return await self.transport.fetch(NewApiKey, _creation("/v1/keys", body))

    def list_keys(self, *, organisation: str | None = None) -> AsyncGenerator[ApiKey, None]:
        """Yield an organisation's API keys, without their values. Needs an admin's key."""
        return self.transport.each(ApiKey, "/v1/keys", organisation=organisation)

    async def revoke_key(self, key_id: str) -> ApiKey:
        """Revoke an API key permanently, and return its record.

        `key_id` is the key's id or the key itself. Needs an admin's key.

        Raises `NotFoundError` if there is no such key.
        """
        call = Call("POST", "/v1/keys/revoke", json={"key": key_id})
        return await self.transport.fetch(ApiKey, call)

    async def create_project(self, name: str, *, organisation: str | None = None) -> Project:
        """Create a project. Needs an admin's key. Raises `ConflictError` if the name is taken."""
        body = {"name": name, "organisation": organisation}
        return await self.transport.fetch(Project, _creation("/v1/projects", body))

    def list_projects(self, *, organisation: str | None = None) -> AsyncGenerator[Project, None]:
        """Yield an organisation's projects. Needs an admin's key."""
        return self.transport.each(Project, "/v1/projects", organisation=organisation)

    async def create_organisation(self, name: str, **quota: Unpack[QuotaOptions]) -> Organisation:
        """Create an organisation, with a project named `default`. Needs an operator's key.

        Raises `ConflictError` if the name is taken.
        """
        call = _creation("/v1/organisations", {"name": name, **quota})
        return await self.transport.fetch(Organisation, call)

    def list_organisations(self) -> AsyncGenerator[Organisation, None]:
        """Yield every organisation. Needs an operator's key."""
        return self.transport.each(Organisation, "/v1/organisations")

    async def get_organisation(self, name: str) -> Organisation:
        """Return an organisation's quota and usage.

        Raises `NotFoundError` if the key may not see the organisation.
        """
        call = Call("GET", f"/v1/organisations/{segment(name)}")
        return await self.transport.fetch(Organisation, call)

    async def set_quota(self, name: str, **quota: Unpack[QuotaOptions]) -> Organisation:
        """Change the given limits of an organisation, and keep the others.

        Lowering a limit stops no running sandbox. Needs an operator's key.
        """
        call = Call("PATCH", f"/v1/organisations/{segment(name)}", json=quota)
        return await self.transport.fetch(Organisation, call)

    async def set_network(
        self, name: str, **policies: Unpack[OrganisationNetworkOptions]
    ) -> Organisation:
        """Change an organisation's default network policy, its maximum network policy, or both.

        Needs an admin's key.
        """
        call = Call("PATCH", f"/v1/organisations/{segment(name)}/network", json=policies)
        return await self.transport.fetch(Organisation, call)


def _creation(path: str, body: Mapping[str, object]) -> Call:
    return Call("POST", path, json=body, is_repeatable=False)
