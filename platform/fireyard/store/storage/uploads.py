"""Build contexts and image archives, which a project refers to by the hash of their content."""

from fireyard.model.builds import UploadInfo
from fireyard.model.storage import own_key
from fireyard.store.database import Database


class UploadRow(UploadInfo):
    """An upload, and the object that holds it."""

    object_id: str

    @property
    def key(self) -> str:
        """Return the upload's key in the object store."""
        return own_key("upload", self.object_id)


async def add(database: Database, project_id: str, sha256: str, object_id: str) -> None:
    """Record an upload, replacing any earlier upload of the same content."""
    await database.value(
        """WITH replaced AS (
            DELETE FROM uploads WHERE project_id = :project_id AND sha256 = :sha256
        ) INSERT INTO uploads VALUES (:object_id, :project_id, :sha256)""",
        object_id=object_id,
        project_id=project_id,
        sha256=sha256,
    )


async def find(database: Database, project_id: str, sha256: str) -> UploadRow | None:
    """Return the project's upload with that hash, and mark it as used."""
    return await database.one(
        UploadRow,
        """UPDATE uploads SET used_at = now() FROM stored_objects
        WHERE project_id = :project_id AND sha256 = :sha256 AND id = object_id
        RETURNING sha256, object_id, bytes""",
        project_id=project_id,
        sha256=sha256,
    )


async def purge(database: Database, unused_seconds: float, project_id: str | None = None) -> None:
    """Delete unused uploads, except those of projects that are building."""
    await database.value(
        """DELETE FROM uploads WHERE used_at <= now() - make_interval(secs => :seconds)
            AND project_id = coalesce(:project_id, project_id)
            AND project_id NOT IN (SELECT project_id FROM builds WHERE finished_at IS NULL)""",
        seconds=unused_seconds,
        project_id=project_id,
    )
