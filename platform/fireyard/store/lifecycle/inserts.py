"""The statements that add sandboxes. Each also takes quota, and room on a host."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import asyncpg

from fireyard.model.hosts import HostInfo, generic_shape
from fireyard.model.ids import derived_id, new_id
from fireyard.model.network import NetworkPolicy
from fireyard.model.sandboxes import CreateSandbox, ForkSandbox, MachineSize
from fireyard.model.templates import TemplateVersion
from fireyard.model.volumes import MountedVolume
from fireyard.store.database import Database
from fireyard.store.history.steps import StepSettings
from fireyard.store.lifecycle.sandbox_rows import SandboxRow, change, change_all

_REQUESTED_COLUMNS = """organisation_id, project_id, template, release_id, snapshot_id,
    vcpus, memory_mib, disk_mib, env, metadata, idempotency_key, request_fingerprint,
    created_by_key, history,
    network, credentials, idle, checkpoint_every, has_default_saves, expires_at, volumes"""
_REQUESTED_VALUES = """:organisation_id, :project_id, :template, :release_id, :snapshot_id,
    :vcpus, :memory_mib, :disk_mib, :env, :metadata, :idempotency_key, :fingerprint,
    :key_id, :history,
    :network, :credentials, :idle, :checkpoint_every, false,
    now() + make_interval(secs => :lifetime), :volumes"""


@dataclass(frozen=True)
class SandboxSource:
    """What a sandbox starts from: a template version, or a checkpoint."""

    template: str
    release_id: str
    release: TemplateVersion
    size: MachineSize
    env: dict[str, str]
    snapshot_id: str | None = None
    volumes: Sequence[MountedVolume] = ()
    is_generic: bool = False
    """This is the shared `base` template, whose pooled VMs can also take another root disk."""

    @cached_property
    def generic_shape(self) -> str | None:
        """Return the key of the generic VMs that can serve this source, if any can."""
        return None if self.snapshot_id or self.release.needs_own_boot else generic_shape(self.size)

    @property
    def offered_shape(self) -> str | None:
        """The key under which this source's pooled VMs also serve other sources, if they do."""
        return self.generic_shape if self.is_generic else None

    @cached_property
    def shape(self) -> str:
        """Return the pool key. Pooled VMs with the same key are interchangeable."""
        return derived_id(self.release_id, self.size.model_dump_json(), self.snapshot_id or "")


@dataclass(frozen=True)
class NewSandbox:
    """A create request, with its source, network policy and volumes resolved."""

    organisation_id: str
    project_id: str
    request: CreateSandbox
    source: SandboxSource
    network: NetworkPolicy
    idempotency_key: str | None
    fingerprint: str
    volumes: Sequence[MountedVolume] = ()
    key_id: str | None = None
    """The API key that asked for the sandbox. None for the platform's own sandboxes."""


@dataclass(frozen=True)
class NewFork:
    """A fork request, with its parent and its children's metadata."""

    parent: SandboxRow
    request: ForkSandbox
    metadata: list[dict[str, str]]
    idempotency_key: str | None
    fingerprint: str
    key_id: str


async def place(database: Database, new: NewSandbox, host: HostInfo) -> SandboxRow | None:
    """Add a sandbox that `host` is to start. Returns None if the idempotency key is taken."""
    return await change(
        database,
        f"""INSERT INTO sandboxes ({_REQUESTED_COLUMNS}, id, host, vmm, state, operation, source)
        VALUES ({_REQUESTED_VALUES}, :id, :host, :vmm, 'creating', 'create', 'snapshot')
        ON CONFLICT (project_id, idempotency_key) DO NOTHING""",
        id=new_id(),
        host=host.name,
        vmm=host.vmm,
        **_requested(new),
    )


async def place_batch(
    database: Database, new: NewSandbox, hosts: Sequence[HostInfo]
) -> SandboxRow | None:
    """Add one sandbox on each of `hosts`, or none at all, and return the first.

    The first sandbox carries the idempotency key. Returns None if that key is taken.
    """
    ids = sorted(new_id() for _ in hosts)
    first_only = "CASE member.id WHEN :first_id THEN :idempotency_key END"
    try:
        first = await change_all(
            database,
            f"""INSERT INTO sandboxes (
                {_REQUESTED_COLUMNS}, id, host, vmm, fork_id, state, operation, source
            ) SELECT {_REQUESTED_VALUES.replace(":idempotency_key", first_only)},
                member.*, :first_id, 'creating', 'create', 'snapshot'
            FROM unnest(:ids::text[], :hosts::text[], :vmms::text[]) AS member (id, host, vmm)""",
            None,
            "sandbox.id = :first_id",
            ids=ids,
            first_id=ids[0],
            hosts=[host.name for host in hosts],
            vmms=[host.vmm for host in hosts],
            **_requested(new),
        )
    except asyncpg.UniqueViolationError:
        return None
    return first[0]


def _taking_pooled_vm(shape_column: str, on_host: str) -> str:
    is_ready = f"{shape_column} = :shape AND state = 'ready'"
    return f"""claimed AS (DELETE FROM pooled_vms WHERE id = (
        SELECT vm.id FROM (
            SELECT name FROM hosts
            WHERE status = 'in_service' AND has_gateway AND usage ->> 'pressure' = 'none'
                AND last_heartbeat_at > now() - make_interval(secs => :silence_seconds)
                AND (used_vcpus + :vcpus::integer > vcpus) IS NOT TRUE AND {on_host}
                AND name <> ALL (ARRAY(
                    SELECT host FROM reserved_room AS reserved JOIN free_room USING (host)
                    WHERE free_room.memory_mib - reserved.memory_mib < :memory_mib::integer
                        OR free_room.vcpus - reserved.vcpus < :vcpus::integer
                        OR free_room.sandboxes <= reserved.sandboxes
                ))
            ORDER BY memory_mib - used_memory_mib
        ) AS fullest, LATERAL (
            SELECT id FROM pooled_vms WHERE host = fullest.name AND {is_ready}
            ORDER BY created_at LIMIT 1 FOR UPDATE SKIP LOCKED
        ) AS vm
        -- With an empty pool, this makes one lookup in place of one for each host.
        WHERE EXISTS (SELECT FROM pooled_vms WHERE {is_ready})
        LIMIT 1
    ) RETURNING id, host)"""


_TAKE_EXACT = _taking_pooled_vm("shape", "true")
_TAKE_GENERIC = _taking_pooled_vm(
    "generic_shape", "name IN (SELECT host FROM cached_disks WHERE disk_id = :disk_id)"
)
_INSERT_CLAIMED = f"""INSERT INTO sandboxes (
    {_REQUESTED_COLUMNS}, id, host, vmm, state, operation, source, egress_version_in_force
) SELECT {_REQUESTED_VALUES}, id, host, (SELECT vmm FROM hosts WHERE name = host),
    :state, :operation, 'pool', -1
FROM claimed"""


async def claim(database: Database, new: NewSandbox, silence_seconds: float) -> SandboxRow | None:
    """Turn a pooled VM of the same source into the sandbox, in one statement.

    Returns None if no VM is ready, or the idempotency key is taken. The worker has not yet been
    sent the sandbox's settings. A VM that comes from a checkpoint is still paused.
    """
    return await _claim(
        database,
        new,
        _TAKE_EXACT,
        shape=new.source.shape,
        state="running",
        operation="unpause" if new.source.snapshot_id else None,
        silence_seconds=silence_seconds,
    )


async def claim_generic(
    database: Database, new: NewSandbox, silence_seconds: float
) -> SandboxRow | None:
    """Like `claim`, for a generic VM on a host that has the source's disk.

    The sandbox is still `creating`, because the VM has yet to get that disk.
    """
    return await _claim(
        database,
        new,
        _TAKE_GENERIC,
        shape=new.source.generic_shape,
        disk_id=new.source.release.disk_sha256,
        state="creating",
        operation="create",
        silence_seconds=silence_seconds,
    )


async def _claim(
    database: Database, new: NewSandbox, take: str, **parameters: object
) -> SandboxRow | None:
    try:
        claimed = await change_all(database, _INSERT_CLAIMED, take, **parameters, **_requested(new))
    except asyncpg.UniqueViolationError:
        return None
    return next(iter(claimed), None)


async def place_children(
    database: Database,
    fork: NewFork,
    snapshot_id: str,
    hosts: list[str],
    at_step: StepSettings | None = None,
) -> list[SandboxRow]:
    """Add a fork's children, one on each of `hosts`, or none at all.

    The children's ids are in the order of `hosts` and of the fork's metadata. The first child
    carries the idempotency key, and its id is the fork's id. With `at_step`, the parent may be
    deleted.
    """
    ids, request = sorted(new_id() for _ in hosts), fork.request
    return await change_all(
        database,
        """INSERT INTO sandboxes (
            id, host, snapshot_id, fork_id, parent, idempotency_key, request_fingerprint,
            created_by_key, state, operation, source,
            organisation_id, project_id, template, release_id, metadata, vmm, credentials, idle,
            may_keep_awake, checkpoint_every, has_default_saves,
            vcpus, memory_mib, disk_mib, env, volumes, network, history, expires_at
        ) SELECT child.id, child.host, :snapshot_id, :fork_id, parent.id,
            CASE child.id WHEN :fork_id THEN :idempotency_key END, :fingerprint,
            :key_id, 'creating', 'create', 'snapshot',
            organisation_id, project_id, template, release_id, child.metadata, vmm, credentials,
            idle, may_keep_awake, checkpoint_every, has_default_saves,
            coalesce((step #> '{size,vcpus}')::integer, vcpus),
            coalesce((step #> '{size,memory_mib}')::integer, memory_mib),
            coalesce((step #> '{size,disk_mib}')::integer, disk_mib),
            coalesce(step -> 'env', env), coalesce(step -> 'volumes', as_copies(volumes)),
            coalesce(:network, network), coalesce(:history, history),
            coalesce(now() + make_interval(secs => :lifetime), CASE
                WHEN state <> 'deleted' THEN expires_at ELSE now() + (expires_at - created_at)
            END)
        FROM sandboxes AS parent, CAST (:at_step AS jsonb) AS step,
            unnest(:ids::text[], :hosts::text[], :metadata::jsonb[]) AS child (id, host, metadata)
        WHERE parent.id = :parent_id AND (parent.state <> 'deleted' OR step IS NOT NULL)""",
        parent_id=fork.parent.id,
        ids=ids,
        hosts=hosts,
        metadata=fork.metadata,
        snapshot_id=snapshot_id,
        fork_id=ids[0],
        idempotency_key=fork.idempotency_key,
        fingerprint=fork.fingerprint,
        key_id=fork.key_id,
        at_step=at_step and at_step.model_dump(mode="json"),
        network=request.network and request.network.policy.model_dump(),
        history=request.history,
        lifetime=request.lifetime,
    )


def _requested(new: NewSandbox) -> dict[str, object]:
    request, source = new.request, new.source
    return {
        "organisation_id": new.organisation_id,
        "project_id": new.project_id,
        "key_id": new.key_id,
        "template": source.template,
        "release_id": source.release_id,
        "snapshot_id": source.snapshot_id,
        "vcpus": source.size.vcpus,
        "memory_mib": source.size.memory_mib,
        "disk_mib": source.size.disk_mib,
        "env": source.env | request.env,
        "metadata": request.metadata,
        "idempotency_key": new.idempotency_key,
        "fingerprint": new.fingerprint,
        "network": new.network.model_dump(),
        "credentials": request.credentials,
        "idle": request.idle.model_dump(),
        "checkpoint_every": request.checkpoint_every,
        "history": request.history,
        "lifetime": request.lifetime,
        "volumes": [volume.model_dump() for volume in new.volumes or source.volumes],
    }
