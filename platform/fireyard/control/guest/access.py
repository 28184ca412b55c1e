"""Getting a client for a sandbox's guest agent."""

from dataclasses import dataclass

from fireyard.control.egress.enforcement import Egress
from fireyard.control.guest.client import Guest
from fireyard.control.sandboxes.activity import note_activity
from fireyard.control.sandboxes.checks import require_not_locked_out, require_not_quarantined
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.history import History
from fireyard.control.sandboxes.resume import Resumer
from fireyard.control.settings import ControlSettings
from fireyard.control.workers.client import Workers
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


@dataclass(frozen=True)
class GuestAccess:
    """Makes `Guest` clients. Its callers have already checked access to the sandbox."""

    database: Database
    executor: Executor
    resumer: Resumer
    history: History
    workers: Workers
    egress: Egress
    settings: ControlSettings

    async def reach(
        self, sandbox: SandboxRow, kind: type[Guest] = Guest, may_wake: bool = True
    ) -> Guest:
        """Return a client for a user's request. `may_wake` also counts the request as activity."""
        require_not_locked_out(sandbox)
        require_not_quarantined(sandbox)
        if may_wake and (sandbox.idle.wake or sandbox.is_awake):
            sandbox = await note_activity(self.database, sandbox)
        await self.history.await_captures(sandbox)  # The request's changes are the next step's.
        if may_wake:
            sandbox = await self.egress.require_in_force(await self.resumer.wake(sandbox))
        return self.client_for(sandbox, kind)

    def client_for(self, sandbox: SandboxRow, kind: type[Guest] = Guest) -> Guest:
        """Return a client without waking the sandbox or counting as activity."""
        outage_seconds = self.settings.worker_outage_seconds
        return kind(sandbox, self.executor, self.resumer, self.workers, outage_seconds)
