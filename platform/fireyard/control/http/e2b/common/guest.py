"""A sandbox's agent, with the manners of E2B's daemon."""

from fireyard.control.guest.client import Guest
from fireyard.model.errors import Code, ConflictError
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


class Daemon(Guest):
    def locate(self, path: str) -> str:
        """A relative path starts at the user's home. Only an empty one means the template's."""
        return path or self.sandbox.release.workdir or "."

    async def _wake(self) -> None:
        """A request that is under way does not undo a pause."""
        if self.sandbox.has_lapsed:
            raise paused(self.sandbox)
        await super()._wake()


def paused(sandbox: SandboxRow) -> ConflictError:
    detail = f"Sandbox {sandbox.id} is paused. Connect to it to resume it."
    return ConflictError(Code.SANDBOX_ASLEEP, detail)
