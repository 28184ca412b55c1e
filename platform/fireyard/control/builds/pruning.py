"""Emptying a project's build cache on request."""

from fireyard.model.errors import Code, ConflictError
from fireyard.store.database import Database
from fireyard.store.images import build_cache, builds
from fireyard.store.storage import stored_objects, uploads
from fireyard.store.tenancy.keys import Caller


async def prune_cache(database: Database, caller: Caller) -> None:
    """Delete the project's cached steps, images and uploads, unless a build is running."""
    if running := await builds.find_running(database, caller.project_id):
        detail = f"Build {running} is still using the cache. Retry when the build has finished."
        raise ConflictError(Code.BUILD_IN_PROGRESS, detail)
    await build_cache.purge(database, 0, caller.project_id)
    await uploads.purge(database, 0, caller.project_id)
    await stored_objects.note_disuse(database, caller.organisation_id)
