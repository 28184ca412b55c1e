"""Build contexts and image archives, which a project knows by the hash of their content."""

from fireyard.model.builds import UploadInfo, upload_object
from fireyard.store.database import Database


class UploadRow(UploadInfo):
    object_id: str

    @property
    def key(self) -> str:
        return upload_object(self.object_id)


async def add(database: Database, project_id: str, sha256: str, object_id: str) -> None:
    await database.value(
        """WITH replaced AS (DELETE FROM uploads WHERE project_id = $2 AND sha256 = $3)
        INSERT INTO uploads VALUES ($1, $2, $3)""",
        *(object_id, project_id, sha256),
    )


async def find(database: Database, project_id: str, sha256: str) -> UploadRow | None:
    """It counts as a use."""
    return await database.one(
        UploadRow,
        """UPDATE uploads SET used_at = now() FROM stored_objects
        WHERE project_id = $1 AND sha256 = $2 AND id = object_id
        RETURNING sha256, object_id, bytes""",
        *(project_id, sha256),
    )


async def purge(database: Database, unused_seconds: float, project_id: str | None = None) -> None:
    """Those of a project that is building stay."""
    await database.value(
        """DELETE FROM uploads WHERE used_at <= now() - make_interval(secs => $1)
            AND project_id = coalesce($2, project_id)
            AND project_id NOT IN (SELECT project_id FROM builds WHERE finished_at IS NULL)""",
        *(unused_seconds, project_id),
    )
