"""Tenants' volumes. Triggers attach them when a sandbox is added, and free them afterwards."""

import asyncpg

from fireyard.model import limits
from fireyard.model.volumes import VolumeInfo
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller

_ROWS = """
    SELECT volume.*, project.name AS project, coalesce(object.bytes, 0) AS stored_bytes,
        (SELECT sandbox_id FROM attachments WHERE volume_id = volume.id AND is_writer) AS writer,
        ARRAY(
            SELECT DISTINCT sandbox_id FROM attachments WHERE volume_id = volume.id
                AND NOT is_writer ORDER BY 1 LIMIT 100
        ) AS readers
    FROM volumes AS volume JOIN projects AS project ON project.id = volume.project_id
    LEFT JOIN stored_objects AS object ON object.id = volume.version"""


class VolumeRow(VolumeInfo):
    """A volume. `version` is the id of its saved content, or None if it was never saved."""

    version: str | None


async def add(
    database: Database, caller: Caller, volume_id: str, name: str, size_mib: int, like: str | None
) -> None:
    """Add an empty volume, or a clone of the volume `like`.

    Nothing is added if the name or id is taken, the project is at its limit, or `like` is gone.
    """
    await database.value(
        """INSERT INTO volumes (id, organisation_id, project_id, name, size_mib, version, saved_at)
        SELECT :volume_id, :organisation_id, :project_id, :name, :size_mib, original.version,
            original.saved_at
        FROM (SELECT) AS one LEFT JOIN volumes AS original ON original.id = :original_id
        WHERE original.id IS NOT DISTINCT FROM :original_id
            AND (SELECT count(*) FROM volumes WHERE project_id = :project_id AND backup_of IS NULL)
                < :most
        ON CONFLICT DO NOTHING""",
        volume_id=volume_id,
        organisation_id=caller.organisation_id,
        project_id=caller.project_id,
        name=name,
        size_mib=size_mib,
        original_id=like,
        most=limits.VOLUMES_PER_PROJECT,
    )


async def find(database: Database, project_id: str, id_or_name: str) -> VolumeRow | None:
    """Return one of the project's volumes. An id takes precedence over a name."""
    query = f"""{_ROWS}
        WHERE volume.project_id = :project_id AND :id_or_name IN (volume.id, volume.name)
        ORDER BY volume.id <> :id_or_name LIMIT 1"""
    return await database.one(VolumeRow, query, project_id=project_id, id_or_name=id_or_name)


async def list_after(
    database: Database, project_id: str, after: str, limit: int
) -> list[VolumeInfo]:
    """Return a page of the project's volumes, in order of name."""
    query = f"""{_ROWS} WHERE volume.project_id = :project_id AND volume.name > :after
        ORDER BY volume.name LIMIT :limit"""
    return await database.all(VolumeInfo, query, project_id=project_id, after=after, limit=limit)


async def delete(database: Database, volume_id: str) -> bool:
    """Delete a volume. Returns False if it is attached to a sandbox."""
    try:
        await database.value("DELETE FROM volumes WHERE id = :volume_id", volume_id=volume_id)
    except asyncpg.ForeignKeyViolationError:
        return False
    return True


async def list_versions(database: Database, sandbox: SandboxRow) -> list[str | None]:
    """Return the saved version of each of the sandbox's volumes, in order."""
    found = await database.value(
        """SELECT array_agg(version ORDER BY place)
        FROM unnest(:ids::text[]) WITH ORDINALITY AS wanted (id, place)
        LEFT JOIN volumes USING (id)""",
        ids=[volume.id for volume in sandbox.volumes],
    )
    return list(found or [])


async def publish(database: Database, sandbox: SandboxRow, versions: list[str]) -> None:
    """Make `versions`, one for each drive, the content of the volumes that the sandbox writes.

    Nothing changes if the sandbox has gone back in time since the row was read.
    """
    if versions:
        await database.value(
            """UPDATE volumes SET version = (:versions::text[])[slot + 1], saved_at = now()
            FROM attachments
            WHERE volume_id = id AND sandbox_id = :sandbox_id AND is_writer AND EXISTS (
                SELECT FROM sandboxes WHERE id = :sandbox_id AND timeline = :timeline FOR SHARE
            )""",
            sandbox_id=sandbox.id,
            versions=versions,
            timeline=sandbox.timeline,
        )
