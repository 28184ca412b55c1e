"""Growing a sandbox's disk. `resume.py` changes its vCPUs and memory.

The row changes first. Every VM that starts afterwards grows its disk to the row's size, so only a
VM that is already running needs a request.
"""

from dataclasses import dataclass

from fireyard.control.sandboxes.checks import deleted_error, require_not_quarantined
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.resume import Resumer
from fireyard.control.workers.client import Workers
from fireyard.model.errors import Code, ConflictError, InvalidRequestError
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.lifecycle import sandboxes
from fireyard.store.lifecycle.sandbox_rows import RESIDENT, SandboxRow


@dataclass(frozen=True)
class Resizer:
    """Grows disks."""

    database: Database
    executor: Executor
    resumer: Resumer
    workers: Workers

    async def grow_disk(self, sandbox: SandboxRow, disk_mib: int) -> SandboxRow:
        """Return once the sandbox's next command would find a disk of this size."""
        require_not_quarantined(sandbox)
        if disk_mib < sandbox.disk_mib:
            detail = f"disk_mib: the disk has {sandbox.disk_mib} MiB, and cannot shrink."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "disk_mib")
        if sandbox.state == State.PAUSED:  # The guest must run, and may be set not to wake.
            await self.resumer.wake(sandbox)
        if not (grown := await sandboxes.grow_disk(self.database, sandbox.id, disk_mib)):
            raise deleted_error(sandbox.id)
        while (grown := await self.executor.wait_until_idle(grown)).state in RESIDENT:
            grown = await self.resumer.wake(grown)
            try:
                await self.workers.grow_disk(grown)
                break
            except ConflictError:
                tried, grown = grown, await self.executor.get(grown.id)
                if grown.sequence == tried.sequence:  # Otherwise the VM has paused or moved.
                    raise
        return grown
