"""Demand that was turned away for lack of room."""

from fireyard.model.ids import new_id
from fireyard.model.sandboxes import MachineSize
from fireyard.store.database import Database

_COUNTED = "interval '1 minute'"


async def record(
    database: Database,
    project_id: str,
    key: str | None,
    size: MachineSize,
    count: int = 1,
    is_resume: bool = False,
) -> None:
    """`key` is a create's or a fork's idempotency key, or the id of a sandbox that is to resume."""
    await database.value(
        """INSERT INTO refusals VALUES ($1, $2, $3, $4, $5, $6)
        ON CONFLICT (project_id, key) DO UPDATE SET refused_at = now()""",
        *(project_id, key or new_id(), count, count * size.vcpus, count * size.memory_mib),
        is_resume,
    )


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


async def waiting_to_resume_mib(database: Database) -> int:
    return int(await database.value("SELECT coalesce(sum(memory_mib), 0) FROM waiting_resumes"))


async def purge(database: Database) -> None:
    await database.value(f"DELETE FROM refusals WHERE refused_at < now() - {_COUNTED}")
