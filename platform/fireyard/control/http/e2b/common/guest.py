"""A guest client that behaves like E2B's envd."""

from fireyard.control.guest.client import Guest
from fireyard.model.errors import Code, ConflictError
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


class EnvdGuest(Guest):
    """A `Guest` with envd's rules for relative paths and paused sandboxes."""

    def locate(self, path: str) -> str:
        """Resolve a path. A relative path starts at the user's home, and "" is the workdir."""
        return path or self.sandbox.release.workdir or "."

    async def _wake(self) -> None:
        """Wake the sandbox, unless it is paused. A request in progress must not undo a pause."""
        if self.sandbox.has_timed_out:
            raise paused_error(self.sandbox)
        await super()._wake()


def paused_error(sandbox: SandboxRow) -> ConflictError:
    """Return the error for a request to a paused sandbox."""
    detail = f"Sandbox {sandbox.id} is paused. Connect to it to resume it."
    return ConflictError(Code.SANDBOX_ASLEEP, detail)
