"""The statements that add sandboxes. Each also takes quota, and room on a host."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import asyncpg

from fireyard.model.hosts import HostInfo
from fireyard.model.ids import derived_id, new_id
from fireyard.model.network import NetworkPolicy
from fireyard.model.sandboxes import CreateSandbox, MachineSize
from fireyard.model.templates import TemplateVersion
from fireyard.model.volumes import MountedVolume
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import SandboxRow, change, change_all

_ASKED_COLUMNS = """organisation_id, project_id, template, release_id, snapshot_id,
    vcpus, memory_mib, disk_mib, env, metadata, idempotency_key, request_fingerprint,
    network, credentials, idle, checkpoint_every, expires_at, volumes"""
_ASKED_VALUES = """$1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16,
    now() + make_interval(secs => $17), $18"""


@dataclass(frozen=True)
class SandboxSource:
    """A template, or a checkpoint."""

    template: str
    release_id: str
    release: TemplateVersion
    size: MachineSize
    env: dict[str, str]
    snapshot_id: str | None = None
    volumes: Sequence[MountedVolume] = ()

    @cached_property
    def shape(self) -> str:
        """VMs of one shape can stand in for each other."""
        return derived_id(self.release_id, self.size.model_dump_json(), self.snapshot_id or "")


@dataclass(frozen=True)
class NewSandbox:
    organisation_id: str
    project_id: str
    request: CreateSandbox
    origin: SandboxSource
    network: NetworkPolicy
    idempotency_key: str | None
    fingerprint: str
    volumes: Sequence[MountedVolume] = ()


async def place(database: Database, new: NewSandbox, host: HostInfo) -> SandboxRow | None:
    """Returns None if the idempotency key was used before."""
    return await change(
        database,
        f"""INSERT INTO sandboxes ({_ASKED_COLUMNS}, id, host, vmm, state, operation, source)
        VALUES ({_ASKED_VALUES}, $19, $20, $21, 'creating', 'create', 'snapshot')
        ON CONFLICT (project_id, idempotency_key) DO NOTHING""",
        *(*_asked(new), new_id(), host.name, host.vmm),
    )


async def claim(database: Database, new: NewSandbox, silence_seconds: float) -> SandboxRow | None:
    """Make a pooled VM the sandbox. None if there is none, or the idempotency key was used before.

    Its worker has yet to hear of its settings. One that comes from a checkpoint waits paused.
    """
    try:
        claimed = await change_all(
            database,
            f"""INSERT INTO sandboxes (
                {_ASKED_COLUMNS}, id, host, vmm, state, operation, source, egress_version_in_force
            ) SELECT {_ASKED_VALUES}, id, host, (SELECT vmm FROM hosts WHERE name = host),
                'running', CASE WHEN $5::text IS NOT NULL THEN 'unpause' END, 'pool', -1
            FROM claimed""",
            *(*_asked(new), new.origin.shape, silence_seconds),
            after="""claimed AS (DELETE FROM pooled_vms WHERE id = (
                SELECT vm.id FROM (
                    SELECT name FROM hosts
                    WHERE status = 'in_service' AND has_gateway AND usage ->> 'pressure' = 'none'
                        AND last_heartbeat_at > now() - make_interval(secs => $20)
                        AND name <> ALL (ARRAY(
                            SELECT host FROM reserved_room AS reserved JOIN free_room USING (host)
                            WHERE free_room.memory_mib - reserved.memory_mib < $7::integer
                                OR free_room.sandboxes <= reserved.sandboxes
                        ))
                    ORDER BY memory_mib - used_memory_mib
                ) AS fullest, LATERAL (
                    SELECT id FROM pooled_vms
                    WHERE host = fullest.name AND shape = $19 AND state = 'ready'
                    ORDER BY created_at LIMIT 1 FOR UPDATE SKIP LOCKED
                ) AS vm
                -- A miss then looks once, and not on each host.
                WHERE EXISTS (SELECT FROM pooled_vms WHERE shape = $19 AND state = 'ready')
                LIMIT 1
            ) RETURNING id, host)""",
        )
    except asyncpg.UniqueViolationError:
        return None
    return next(iter(claimed), None)


async def place_children(
    database: Database,
    parent: SandboxRow,
    snapshot_id: str,
    hosts: list[str],
    idempotency_key: str | None,
    fingerprint: str,
) -> list[SandboxRow]:
    """One on each of `hosts`, or none at all. The first of them carries the idempotency key."""
    ids = sorted(new_id() for _ in hosts)
    return await change_all(
        database,
        """INSERT INTO sandboxes (
            id, host, snapshot_id, fork_id, parent, idempotency_key, request_fingerprint,
            state, operation, source, organisation_id, project_id, template, release_id,
            vcpus, memory_mib, disk_mib, env, metadata, vmm, network, credentials,
            idle, may_keep_awake, checkpoint_every, expires_at, volumes
        ) SELECT child.id, child.host, $4, $5, parent.id, CASE child.id WHEN $5 THEN $6 END, $7,
            'creating', 'create', 'snapshot', organisation_id, project_id, template, release_id,
            vcpus, memory_mib, disk_mib, env, metadata, vmm, network, credentials,
            idle, may_keep_awake, checkpoint_every, expires_at, as_copies(volumes)
        FROM sandboxes AS parent, unnest($2::text[], $3::text[]) AS child (id, host)
        WHERE parent.id = $1 AND parent.state <> 'deleted'""",
        *(parent.id, ids, hosts, snapshot_id, ids[0], idempotency_key, fingerprint),
    )


def _asked(new: NewSandbox) -> tuple[object, ...]:
    request, origin = new.request, new.origin
    return (
        *(new.organisation_id, new.project_id),
        *(origin.template, origin.release_id, origin.snapshot_id),
        *(origin.size.vcpus, origin.size.memory_mib, origin.size.disk_mib),
        *(origin.env | request.env, request.metadata, new.idempotency_key, new.fingerprint),
        *(new.network.model_dump(), request.credentials, request.idle.model_dump()),
        *(request.checkpoint_every, request.lifetime),
        [volume.model_dump() for volume in new.volumes or origin.volumes],
    )
