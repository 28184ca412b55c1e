"""Deleting a sandbox."""

import asyncio
from dataclasses import dataclass

from fireyard.control.sandboxes.checks import require_no_volume_loss
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.settings import ControlSettings
from fireyard.model.errors import Code, FireyardError, UnavailableError
from fireyard.store.database import Database
from fireyard.store.lifecycle import sandboxes, transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


@dataclass(frozen=True)
class Deleter:
    """Deletes sandboxes."""

    database: Database
    executor: Executor
    settings: ControlSettings

    async def delete(self, sandbox: SandboxRow) -> None:
        """Delete the sandbox now. If its worker is down, the VM is removed when the worker returns.

        If the sandbox writes volumes, this raises unless all of those writes have been saved.
        """
        deleted = await transitions.begin_delete(self.database, sandbox)
        deleted = deleted or await sandboxes.find(self.database, sandbox.id)
        if deleted and deleted.writes_volumes:
            await self._await_volumes_saved(deleted)
        elif deleted:
            removal = self.executor.spawn(deleted)
            await asyncio.wait([removal], timeout=self.settings.worker_outage_seconds)

    async def _await_volumes_saved(self, deleted: SandboxRow) -> None:
        try:
            await self.executor.await_operation(deleted)
        except FireyardError as error:
            latest = await sandboxes.find(self.database, deleted.id)
            if latest and latest.operation:
                detail = (
                    f"Sandbox {deleted.id} is deleted, but its volumes are not saved yet. "
                    f"{error.detail} Repeat the delete to wait for the save."
                )
                raise UnavailableError(Code.STORAGE_FAILED, detail) from error
        require_no_volume_loss(await sandboxes.find(self.database, deleted.id) or deleted)
