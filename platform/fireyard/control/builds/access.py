"""Who may use the sandbox in which a build runs its steps."""

from fireyard.model.builds import BUILD_LABEL
from fireyard.model.errors import Code, ForbiddenError
from fireyard.store.database import Database
from fireyard.store.images import builds
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller


async def require_may_use(database: Database, caller: Caller, sandbox: SandboxRow) -> None:
    """Deny a non-admin key access to a build's sandbox, even if that key started the build.

    Changes in that sandbox enter the project's cache, and from there other callers' templates,
    including shared templates.
    """
    if caller.is_admin or (build_id := sandbox.metadata.get(BUILD_LABEL)) is None:
        return
    build = await builds.find(database, build_id)
    if build and build.project_id == sandbox.project_id:
        detail = (
            f"Sandbox {sandbox.id} belongs to build {build.id}, and only an admin key may use it. "
            "Read the build's log instead."
        )
        raise ForbiddenError(Code.FORBIDDEN, detail)
