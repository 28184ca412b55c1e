from datetime import datetime

from fireyard.model.fields import Model
from fireyard.model.hosts import Cause, Heartbeat, HostInfo, HostStatus, Registration
from fireyard.store.database import WITHOUT_WAITING, Database
from fireyard.store.images.templates import SHARED_DISKS

_HOSTS = """
    SELECT *, coalesce(last_heartbeat_at > now() - make_interval(secs => $1), false) AS is_ready,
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
    url: str
    status: HostStatus
    cause: Cause | None
    joined_at: datetime
    starting_vms: int


class Heard(Model):
    time: datetime
    shared_disks: list[str]


async def register(database: Database, registration: Registration) -> None:
    """Add a host, or update one whose worker restarted. It is ready from its next heartbeat.

    A host that joins during a roll, or after a failed roll was cancelled, is on trial. Pooled VMs
    from before may run an older release.
    """
    outdated = "UPDATE pooled_vms SET state = 'leaving' WHERE host = $1"
    await database.value(outdated, registration.host)
    await database.value(
        """INSERT INTO hosts AS old (
            name, url, vmm, vmm_version, memory_mib, max_sandboxes, worker_release, loads,
            volume_id, status
        ) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, CASE
            WHEN EXISTS (SELECT FROM rolls WHERE state IN ('running', 'paused', 'failed'))
                OR (SELECT state = 'cancelled' AND stranded IS NOT NULL
                    FROM rolls ORDER BY id DESC LIMIT 1)
            THEN 'on_trial' ELSE 'in_service'
        END) ON CONFLICT (name) DO UPDATE
        SET url = $2, vmm = $3, vmm_version = $4, memory_mib = $5, max_sandboxes = $6,
            worker_release = $7, loads = $8, volume_id = coalesce($9, old.volume_id),
            (status, cause, problem, joined_at, instance_id) = (
                SELECT * FROM (
                    SELECT excluded.status, NULL, NULL, now(), NULL
                    WHERE old.status = 'ended' OR old.volume_id <> $9
                    UNION ALL
                    SELECT old.status, old.cause, old.problem, old.joined_at, old.instance_id
                ) AS new_or_same ORDER BY 4 DESC LIMIT 1
            )""",
        registration.host,
        registration.url,
        registration.vmm,
        registration.vmm_version,
        registration.memory_mib,
        registration.max_sandboxes,
        registration.worker_release,
        registration.loads.model_dump(),
        registration.volume_id,
    )


async def record_heartbeat(
    database: Database, heartbeat: Heartbeat, unknown_vms: list[str] | None
) -> Heard | None:
    """None if there is no such host. It waits for no disk: the next one says it all again."""
    return await database.one(
        Heard,
        f"""UPDATE hosts SET last_heartbeat_at = now(), lost_at = NULL,
            unknown_vms = coalesce($2, unknown_vms), has_gateway = $3, usage = $4, authorities = $5
        WHERE name = $1 AND status <> 'ended'
        RETURNING now() AS time, {SHARED_DISKS} AS shared_disks, {WITHOUT_WAITING}""",
        heartbeat.host,
        unknown_vms,
        heartbeat.has_gateway,
        heartbeat.usage and heartbeat.usage.model_dump(),
        "" if heartbeat.is_telling_guests else heartbeat.authorities,
    )


async def forget_heartbeats(database: Database) -> None:
    """For when every worker is known to have stopped."""
    await database.value("UPDATE hosts SET last_heartbeat_at = NULL, lost_at = now()")


async def forget_unknown_vms(database: Database, name: str) -> None:
    await database.value("UPDATE hosts SET unknown_vms = '{}' WHERE name = $1", name)


async def hold_any_sandbox(database: Database) -> bool:
    return bool(await database.value("SELECT EXISTS (SELECT FROM hosts WHERE used_sandboxes > 0)"))


async def mark_lost(database: Database, silence_seconds: float) -> None:
    await database.value(
        """UPDATE hosts SET lost_at = now()
        WHERE lost_at IS NULL AND last_heartbeat_at < now() - make_interval(secs => $1)""",
        silence_seconds,
    )


async def mark_lost_if_silent(database: Database, name: str, silence_seconds: float) -> bool | None:
    """Returns whether it is silent, or None if there is no such host."""
    is_silent: bool | None = await database.value(
        """UPDATE hosts SET lost_at = CASE
            WHEN last_heartbeat_at > now() - make_interval(secs => $2) THEN NULL
            ELSE coalesce(lost_at, now())
        END WHERE name = $1 RETURNING lost_at IS NOT NULL""",
        name,
        silence_seconds,
    )
    return is_silent


async def find(database: Database, silence_seconds: float, name: str) -> HostRow | None:
    return await database.one(HostRow, f"{_HOSTS} AND name = $2", silence_seconds, name)


async def list_all(database: Database, silence_seconds: float) -> list[HostRow]:
    """All but those that have ended."""
    return await database.all(HostRow, f"{_HOSTS} ORDER BY name", silence_seconds)


async def list_after(
    database: Database, silence_seconds: float, after: str, limit: int
) -> list[HostInfo]:
    query = f"{_HOSTS} AND name > $2 ORDER BY name LIMIT $3"
    return await database.all(HostInfo, query, silence_seconds, after, limit)
