"""Hosts: registration, heartbeats and lookups. `host_status` changes their status.

A host is ready if its last heartbeat is less than `silence_seconds` old.
"""

from datetime import datetime

from fireyard.model.fields import Model
from fireyard.model.hosts import Cause, Heartbeat, HostInfo, HostStatus, Registration
from fireyard.store.database import WITHOUT_WAITING, Database
from fireyard.store.fleet import cached_disks
from fireyard.store.images.templates import SHARED_DISKS

_HOSTS = """
    SELECT *,
        last_heartbeat_at > now() - make_interval(secs => :silence_seconds) IS TRUE AS is_ready,
        ARRAY(
            SELECT from_kernel FROM proven_kernels WHERE cpu_model = loads ->> 'cpu_model'
                AND to_kernel = loads ->> 'host_kernel' AND from_kernel <> to_kernel
        ) AS proven_kernels
    FROM hosts, LATERAL (
        SELECT count(*) AS pooled_vms, coalesce(sum(vm.memory_mib), 0) AS pooled_memory_mib,
            count(*) FILTER (WHERE vm.state = 'starting') AS starting_vms
        FROM pooled_vms AS vm WHERE vm.host = name
    ) AS pooled
    WHERE status <> 'ended'"""


class HostRow(HostInfo):
    """A host, with the fields that only control needs."""

    url: str
    status: HostStatus
    cause: Cause | None
    joined_at: datetime
    starting_vms: int


class Heard(Model):
    """What the reply to a heartbeat needs from the database."""

    time: datetime
    shared_disks: list[str]


async def register(database: Database, registration: Registration) -> None:
    """Add a host, or update a host whose worker restarted. It is ready from its next heartbeat.

    A host that joins during a roll, or after a failed roll was cancelled, is `on_trial` until its
    canary passes. The host's pooled VMs are dismissed, because they may run an older release.
    Names are reused: a host with another data disk (`volume_id`) is a new host.
    """
    outdated = "UPDATE pooled_vms SET state = 'leaving' WHERE host = :host"
    await database.value(outdated, host=registration.host)
    await cached_disks.forget_host(database, registration.host)
    await database.value(
        """INSERT INTO hosts AS old (
            name, url, vmm, vmm_version, memory_mib, max_sandboxes, worker_release, loads,
            vcpus, volume_id, status
        ) VALUES (
            :host, :url, :vmm, :vmm_version, :memory_mib, :max_sandboxes, :worker_release, :loads,
            :vcpus, :volume_id, CASE
                WHEN EXISTS (SELECT FROM rolls WHERE state IN ('running', 'paused', 'failed'))
                    OR (SELECT state = 'cancelled' AND stranded IS NOT NULL
                        FROM rolls ORDER BY id DESC LIMIT 1)
                THEN 'on_trial' ELSE 'in_service'
            END
        ) ON CONFLICT (name) DO UPDATE
        SET url = :url, vmm = :vmm, vmm_version = :vmm_version, memory_mib = :memory_mib,
            max_sandboxes = :max_sandboxes, worker_release = :worker_release, loads = :loads,
            vcpus = :vcpus, volume_id = coalesce(:volume_id, old.volume_id),
            (status, cause, problem, joined_at, instance_id) = (
                SELECT * FROM (
                    SELECT excluded.status, NULL, NULL, now(), NULL
                    WHERE old.status = 'ended' OR old.volume_id <> :volume_id
                    UNION ALL
                    SELECT old.status, old.cause, old.problem, old.joined_at, old.instance_id
                ) AS new_or_same ORDER BY 4 DESC LIMIT 1
            )""",
        host=registration.host,
        url=registration.url,
        vmm=registration.vmm,
        vmm_version=registration.vmm_version,
        memory_mib=registration.memory_mib,
        max_sandboxes=registration.max_sandboxes,
        vcpus=registration.vcpus,
        worker_release=registration.worker_release,
        loads=registration.loads.model_dump(),
        volume_id=registration.volume_id,
    )


async def record_heartbeat(
    database: Database, heartbeat: Heartbeat, unknown_vms: list[str] | None
) -> Heard | None:
    """Store a heartbeat. Returns None if there is no such host.

    The commit does not wait for the disk, because the next heartbeat repeats everything.
    """
    return await database.one(
        Heard,
        f"""UPDATE hosts SET last_heartbeat_at = now(), lost_at = NULL,
            unknown_vms = coalesce(:unknown_vms, unknown_vms), has_gateway = :has_gateway,
            usage = :usage, authorities = :cas
        WHERE name = :host AND status <> 'ended'
        RETURNING now() AS time, {SHARED_DISKS} AS shared_disks, {WITHOUT_WAITING}""",
        host=heartbeat.host,
        unknown_vms=unknown_vms,
        has_gateway=heartbeat.has_gateway,
        usage=heartbeat.usage.model_dump(),
        cas="" if heartbeat.is_telling_guests else heartbeat.authorities,
    )


async def forget_heartbeats(database: Database) -> None:
    """Mark every host as lost. Call this only when every worker is known to have stopped."""
    await database.value("UPDATE hosts SET last_heartbeat_at = NULL, lost_at = now()")


async def forget_unknown_vms(database: Database, name: str) -> None:
    """Clear a host's list of VMs that the database has no record of."""
    await database.value("UPDATE hosts SET unknown_vms = '{}' WHERE name = :name", name=name)


async def hold_any_sandbox(database: Database) -> bool:
    """Return whether any host has a sandbox."""
    return bool(await database.value("SELECT EXISTS (SELECT FROM hosts WHERE used_sandboxes > 0)"))


async def mark_lost(database: Database, silence_seconds: float) -> None:
    """Mark the hosts that have been silent for that long as lost."""
    await database.value(
        """UPDATE hosts SET lost_at = now()
        WHERE lost_at IS NULL
            AND last_heartbeat_at < now() - make_interval(secs => :silence_seconds)""",
        silence_seconds=silence_seconds,
    )


async def mark_lost_if_silent(database: Database, name: str, silence_seconds: float) -> bool | None:
    """Mark one host as lost if it is silent. Returns whether it is, or None for no such host."""
    is_silent: bool | None = await database.value(
        """UPDATE hosts SET lost_at = CASE
            WHEN last_heartbeat_at > now() - make_interval(secs => :silence_seconds) THEN NULL
            ELSE coalesce(lost_at, now())
        END WHERE name = :name RETURNING lost_at IS NOT NULL""",
        name=name,
        silence_seconds=silence_seconds,
    )
    return is_silent


async def find(database: Database, silence_seconds: float, name: str) -> HostRow | None:
    """Return a host, unless it has been terminated."""
    return await database.one(
        HostRow, f"{_HOSTS} AND name = :name", silence_seconds=silence_seconds, name=name
    )


async def list_all(database: Database, silence_seconds: float) -> list[HostRow]:
    """Return every host that has not been terminated, in order of name."""
    return await database.all(HostRow, f"{_HOSTS} ORDER BY name", silence_seconds=silence_seconds)


async def list_after(
    database: Database, silence_seconds: float, after: str, limit: int
) -> list[HostInfo]:
    """Return a page of the hosts that have not been terminated, in order of name."""
    query = f"{_HOSTS} AND name > :after ORDER BY name LIMIT :limit"
    return await database.all(
        HostInfo, query, silence_seconds=silence_seconds, after=after, limit=limit
    )
