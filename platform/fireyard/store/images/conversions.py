"""The layers of a project's converted images, and the leases on conversions in progress."""

from fireyard.model.fields import Model
from fireyard.store.database import Database

LEASE_SECONDS = 15


class Relative(Model):
    """A converted image that has the same lowest layers as another image."""

    shared_layers: int
    disk_id: str


async def find_relative(database: Database, project_id: str, chains: list[str]) -> Relative | None:
    """Return the converted image that has the most of these chains."""
    return await database.one(
        Relative,
        """SELECT shared_layers, release ->> 'disk_sha256' AS disk_id
        FROM unnest(:chains::text[]) WITH ORDINALITY AS wanted (chain, shared_layers), LATERAL (
            SELECT release FROM image_layers JOIN build_cache USING (project_id, key)
            JOIN template_releases ON id = release_id
            WHERE project_id = :project_id AND chain = wanted.chain LIMIT 1
        ) AS image ORDER BY shared_layers DESC LIMIT 1""",
        project_id=project_id,
        chains=chains,
    )


async def add_layers(database: Database, project_id: str, key: str, chains: list[str]) -> None:
    """Record the chains of the image that has this key in the build cache."""
    await database.value(
        """INSERT INTO image_layers SELECT :project_id, unnest(:chains::text[]), :key
        ON CONFLICT DO NOTHING""",
        project_id=project_id,
        key=key,
        chains=chains,
    )


async def lease(database: Database, project_id: str, subject: str, holder: str) -> bool:
    """Take or extend the lease on a conversion. Return False if another holder has the lease."""
    is_ours = await database.value(
        f"""INSERT INTO image_conversions AS taken
        VALUES (:project_id, :subject, :holder, now() + interval '{LEASE_SECONDS} seconds')
        ON CONFLICT (project_id, subject) DO UPDATE
        SET holder = :holder, leased_until = excluded.leased_until
        WHERE taken.holder = :holder OR taken.leased_until < now()
        RETURNING true""",
        project_id=project_id,
        subject=subject,
        holder=holder,
    )
    return bool(is_ours)


async def release(database: Database, holder: str) -> None:
    """End a holder's lease, and delete any lease that has run out."""
    statement = "DELETE FROM image_conversions WHERE holder = :holder OR leased_until < now()"
    await database.value(statement, holder=holder)
