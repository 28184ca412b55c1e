"""Requests that found no room (the table `refusals`), and room reserved for resumes."""

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.model.ids import new_id
from fireyard.model.sandboxes import MachineSize
from fireyard.store.database import Database
from fireyard.store.fleet.waiting_creates import IS_WAITING

_COUNTED = "interval '1 minute'"
# Each retry renews a reservation, so it lasts for as long as the caller keeps retrying.
_RESERVATION_SECONDS = 15


class ReservedRoom(Model):
    """Room on one host that is kept for resumes that found no room, and are being retried."""

    host: str
    sandboxes: int
    vcpus: int
    memory_mib: int


class UnmetDemand(Model):
    """The capacity that requests lack, as memory. A request that needs more CPU counts as more."""

    total_mib: int
    queued_mib: int
    """The part that is from creates that are still waiting."""


async def record(
    database: Database,
    project_id: str,
    key: str | None,
    size: MachineSize,
    count: int = 1,
    is_resume: bool = False,
) -> None:
    """Record a request that found no room. A resume also gets a reservation, if it qualifies.

    `key` is a create's or a fork's idempotency key, or the id of the sandbox that is to resume.
    """
    key = key or new_id()
    async with database.transaction() as transaction:
        reserves = is_resume and await _may_reserve(transaction, project_id, key, size)
        await transaction.value(
            """INSERT INTO refusals (
                project_id, key, sandboxes, vcpus, memory_mib, is_resume, reserved_until,
                unsuitable_hosts
            ) VALUES (
                :project_id, :key, :count, :vcpus, :memory_mib, :reserves,
                now() + make_interval(secs => :seconds), ARRAY(
                    SELECT host FROM free_room
                    WHERE :reserves AND memory_mib >= :memory_mib::bigint
                        AND vcpus >= :vcpus::bigint AND sandboxes > 0
                )
            ) ON CONFLICT (project_id, key) DO UPDATE SET refused_at = now(),
                is_resume = excluded.is_resume, reserved_until = excluded.reserved_until,
                unsuitable_hosts = excluded.unsuitable_hosts""",
            project_id=project_id,
            key=key,
            count=count,
            vcpus=count * size.vcpus,
            memory_mib=count * size.memory_mib,
            reserves=reserves,
            seconds=_RESERVATION_SECONDS,
        )


async def _may_reserve(transaction: Database, project_id: str, key: str, size: MachineSize) -> bool:
    """Return whether the organisation's quota would admit this resume, and those ahead of it."""
    organisation_id = await transaction.value(
        """SELECT id FROM organisations
        WHERE id = (SELECT organisation_id FROM projects WHERE id = :project_id)
        FOR NO KEY UPDATE""",
        project_id=project_id,
    )
    is_too_much = await transaction.value(
        """SELECT ahead.sandboxes >= :most OR used_sandboxes + ahead.sandboxes + 1 > max_sandboxes
            OR used_vcpus + ahead.vcpus + :vcpus > max_vcpus
            OR used_memory_mib + ahead.memory_mib + :memory_mib > max_memory_mib
        FROM organisations, (
            SELECT count(*) AS sandboxes, coalesce(sum(demand.vcpus), 0) AS vcpus,
                coalesce(sum(demand.memory_mib), 0) AS memory_mib
            FROM reserving_resumes AS demand
            WHERE organisation_id = :organisation_id AND key <> :key
        ) AS ahead WHERE id = :organisation_id""",
        organisation_id=organisation_id,
        key=key,
        vcpus=size.vcpus,
        memory_mib=size.memory_mib,
        most=limits.RESERVING_RESUMES,
    )
    return not is_too_much


async def measure(database: Database) -> UnmetDemand:
    """Add up the waiting creates, and the recent requests that found no room and still have none.

    No organisation counts for more than its quota allows.
    """
    (unmet,) = await database.all(
        UnmetDemand,
        f"""WITH demand AS (
            SELECT project_id, sandboxes, vcpus, memory_mib, false AS is_queued
            FROM refusals AS refused
            WHERE refused_at > now() - {_COUNTED}
                AND NOT EXISTS (SELECT FROM sandboxes WHERE id = key AND holds_host)
                AND NOT EXISTS (
                    SELECT FROM sandboxes
                    WHERE project_id = refused.project_id AND idempotency_key = key
                )
                AND (project_id, key) NOT IN (SELECT project_id, key FROM waiting_creates)
            UNION ALL
            SELECT project_id, sandboxes, sandboxes * vcpus, sandboxes * memory_mib, true
            FROM waiting_creates AS waiter WHERE is_queued AND {IS_WAITING}
        ), by_organisation AS (
            SELECT organisation_id, sum(sandboxes) AS sandboxes, sum(vcpus) AS vcpus,
                sum(memory_mib) AS memory_mib,
                sum(memory_mib * is_queued::integer)::float / sum(memory_mib) AS queued_share
            FROM demand JOIN projects ON projects.id = project_id GROUP BY 1
        ), allowed AS (
            SELECT queued_share, greatest(memory_mib, vcpus * (
                SELECT sum(memory_mib)::float / sum(vcpus) FROM hosts
                WHERE status <> 'ended' AND vcpus IS NOT NULL
            )) * greatest(0, least(
                1,
                (max_sandboxes - used_sandboxes)::float / sandboxes,
                (max_vcpus - used_vcpus)::float / vcpus,
                (max_memory_mib - used_memory_mib)::float / memory_mib
            )) AS mib
            FROM by_organisation JOIN organisations ON organisation_id = organisations.id
        ) SELECT round(coalesce(sum(mib), 0)) AS total_mib,
            round(coalesce(sum(mib * queued_share), 0)) AS queued_mib
        FROM allowed""",
    )
    return unmet


async def list_reserved(database: Database) -> list[ReservedRoom]:
    """Return the room that is reserved on each host."""
    return await database.all(ReservedRoom, "SELECT * FROM reserved_room")


async def purge(database: Database) -> None:
    """Delete the requests that are too old to count."""
    await database.value(f"DELETE FROM refusals WHERE refused_at < now() - {_COUNTED}")
