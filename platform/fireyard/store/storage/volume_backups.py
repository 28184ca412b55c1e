"""Volumes that hold what a rollback or a recovery removed from another volume."""

from fireyard.model.ids import new_id
from fireyard.store.database import Database

KEPT_PER_VOLUME = 3


async def add(
    database: Database, volume_id: str, version: str | None, restored_version: str
) -> str | None:
    """Back up a version of a volume (by default its saved one), and delete the oldest backups.

    Returns the backup's name, or None if the version is the one being restored or already has a
    backup. A backup shares the version's object, so no data is copied.
    """
    name: str | None = await database.value(
        """INSERT INTO volumes (
            id, organisation_id, project_id, name, size_mib, version, saved_at, created_at,
            backup_of
        ) SELECT :backup_id, organisation_id, project_id,
            left(name, 40) || '-backup-' || left(:backup_id, 8),
            size_mib, newer, CASE newer WHEN version THEN saved_at ELSE now() END,
            clock_timestamp(), id
        FROM volumes, coalesce(:version::text, version) AS newer
        WHERE id = :volume_id AND newer <> :restored_version AND NOT EXISTS (
            SELECT FROM volumes AS backup
            WHERE backup.backup_of = :volume_id AND backup.version = newer
        ) RETURNING name""",
        volume_id=volume_id,
        backup_id=new_id(),
        version=version,
        restored_version=restored_version,
    )
    await database.value(
        """DELETE FROM volumes WHERE backup_of = :volume_id AND id IN (
            SELECT id FROM volumes WHERE backup_of = :volume_id
            ORDER BY created_at DESC OFFSET :kept
        )""",
        volume_id=volume_id,
        kept=KEPT_PER_VOLUME,
    )
    return name
