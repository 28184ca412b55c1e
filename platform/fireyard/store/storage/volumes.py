"""Volumes. Triggers attach them as a sandbox is added, and free them when it is gone."""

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
    version: str | None


async def add(
    database: Database, caller: Caller, volume_id: str, name: str, size_mib: int, like: str | None
) -> None:
    """Unless the name or id is taken, the project has too many, or `like` has gone."""
    await database.value(
        """INSERT INTO volumes (id, organisation_id, project_id, name, size_mib, version, saved_at)
        SELECT $1, $2, $3, $4, $5, original.version, original.saved_at
        FROM (SELECT) AS one LEFT JOIN volumes AS original ON original.id = $6
        WHERE original.id IS NOT DISTINCT FROM $6
            AND (SELECT count(*) FROM volumes WHERE project_id = $3 AND backup_of IS NULL) < $7
        ON CONFLICT DO NOTHING""",
        *(volume_id, caller.organisation_id, caller.project_id, name, size_mib, like),
        limits.VOLUMES_PER_PROJECT,
    )


async def find(database: Database, project_id: str, id_or_name: str) -> VolumeRow | None:
    query = f"""{_ROWS} WHERE volume.project_id = $1 AND $2 IN (volume.id, volume.name)
        ORDER BY volume.id <> $2 LIMIT 1"""
    return await database.one(VolumeRow, query, project_id, id_or_name)


async def list_after(
    database: Database, project_id: str, after: str, limit: int
) -> list[VolumeInfo]:
    query = (
        f"{_ROWS} WHERE volume.project_id = $1 AND volume.name > $2 ORDER BY volume.name LIMIT $3"
    )
    return await database.all(VolumeInfo, query, project_id, after, limit)


async def delete(database: Database, volume_id: str) -> bool:
    """Returns False if a sandbox has it."""
    try:
        await database.value("DELETE FROM volumes WHERE id = $1", volume_id)
    except asyncpg.ForeignKeyViolationError:
        return False
    return True


async def list_versions(database: Database, sandbox: SandboxRow) -> list[str | None]:
    """The saved version of each of its volumes, in order."""
    found = await database.value(
        """SELECT array_agg(version ORDER BY place)
        FROM unnest($1::text[]) WITH ORDINALITY AS wanted (id, place)
        LEFT JOIN volumes USING (id)""",
        [volume.id for volume in sandbox.volumes],
    )
    return list(found or [])


async def publish(database: Database, sandbox: SandboxRow, versions: list[str]) -> None:
    """Make these, from its drives in order, what the volumes that it may write hold."""
    if versions:
        await database.value(
            """UPDATE volumes SET version = ($2::text[])[slot + 1], saved_at = now()
            FROM attachments WHERE volume_id = id AND sandbox_id = $1 AND is_writer
                AND EXISTS (SELECT FROM sandboxes WHERE id = $1 AND timeline = $3 FOR SHARE)""",
            *(sandbox.id, versions, sandbox.timeline),
        )
