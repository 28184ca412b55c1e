"""Demand that was turned away for lack of room."""

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.model.ids import new_id
from fireyard.model.sandboxes import MachineSize
from fireyard.store.database import Database

_COUNTED = "interval '1 minute'"


class ReservedRoom(Model):
    """Room on one host that is kept for resumes that were refused, and are being retried."""

    host: str
    memory_mib: int
    sandboxes: int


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
    async with database.transaction() as together:
        reserves = is_resume and await _may_reserve(together, project_id, key, size)
        await together.value(
            """INSERT INTO refusals (
                project_id, key, sandboxes, vcpus, memory_mib, is_resume, unsuitable_hosts
            ) VALUES ($1, $2, $3, $4, $5, $6, ARRAY(
                SELECT host FROM free_room WHERE $6 AND memory_mib >= $5::bigint AND sandboxes > 0
            )) ON CONFLICT (project_id, key) DO UPDATE SET refused_at = now(),
                is_resume = excluded.is_resume, unsuitable_hosts = excluded.unsuitable_hosts""",
            *(project_id, key, count, count * size.vcpus, count * size.memory_mib, reserves),
        )


async def _may_reserve(together: Database, project_id: str, key: str, size: MachineSize) -> bool:
    """Return whether the organisation's quota would admit this resume, and those ahead of it."""
    organisation_id = await together.value(
        """SELECT id FROM organisations
        WHERE id = (SELECT organisation_id FROM projects WHERE id = $1) FOR NO KEY UPDATE""",
        project_id,
    )
    is_too_much = await together.value(
        """SELECT ahead.sandboxes >= $5 OR used_sandboxes + ahead.sandboxes + 1 > max_sandboxes
            OR used_vcpus + ahead.vcpus + $3 > max_vcpus
            OR used_memory_mib + ahead.memory_mib + $4 > max_memory_mib
        FROM organisations, (
            SELECT count(*) AS sandboxes, coalesce(sum(refusal.vcpus), 0) AS vcpus,
                coalesce(sum(refusal.memory_mib), 0) AS memory_mib
            FROM reserving_resumes AS refusal WHERE organisation_id = $1 AND key <> $2
        ) AS ahead WHERE id = $1""",
        *(organisation_id, key, size.vcpus, size.memory_mib, limits.RESERVING_RESUMES),
    )
    return not is_too_much


async def unmet_mib(database: Database) -> int:
    """What has not been granted since. No organisation counts for more than its quota allows."""
    total = await database.value(
        f"""SELECT sum(memory_mib * greatest(0, least(
            1,
            (max_sandboxes - used_sandboxes)::float / sandboxes,
            (max_vcpus - used_vcpus)::float / vcpus,
            (max_memory_mib - used_memory_mib)::float / memory_mib
        )))
        FROM organisations JOIN (
            SELECT organisation_id, sum(sandboxes) AS sandboxes, sum(vcpus) AS vcpus,
                sum(memory_mib) AS memory_mib
            FROM refusals AS refusal JOIN projects ON projects.id = project_id
            WHERE refused_at > now() - {_COUNTED}
                AND NOT EXISTS (SELECT FROM sandboxes WHERE id = key AND holds_host)
                AND NOT EXISTS (
                    SELECT FROM sandboxes
                    WHERE project_id = refusal.project_id AND idempotency_key = key
                )
            GROUP BY 1
        ) AS unmet ON organisation_id = organisations.id"""
    )
    return round(total or 0)


async def list_reserved(database: Database) -> list[ReservedRoom]:
    return await database.all(ReservedRoom, "SELECT * FROM reserved_room")


async def purge(database: Database) -> None:
    await database.value(f"DELETE FROM refusals WHERE refused_at < now() - {_COUNTED}")
