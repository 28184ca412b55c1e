"""Deleting a sandbox, or the sandboxes that have some metadata."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from fireyard.control.sandboxes.checks import require_no_volume_loss
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.history import History
from fireyard.control.settings import ControlSettings
from fireyard.model.errors import Code, FireyardError, UnavailableError
from fireyard.model.sandboxes import Deletion
from fireyard.serving.concurrency import for_each
from fireyard.store.database import Database
from fireyard.store.lifecycle import sandboxes, transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_DELETES_AT_ONCE = 32


@dataclass(frozen=True)
class Deleter:
    """Deletes sandboxes."""

    database: Database
    executor: Executor
    history: History
    settings: ControlSettings

    async def delete(self, sandbox: SandboxRow) -> None:
        """Delete the sandbox now. If its worker is down, the VM is removed when the worker returns.

        If the sandbox writes volumes, this raises unless all of those writes have been saved.
        """
        with suppress(FireyardError, TimeoutError):  # The last step is the one that matters most.
            async with asyncio.timeout(self.settings.worker_outage_seconds):
                await self.history.await_captures(sandbox)
        deleted = await transitions.begin_delete(self.database, sandbox)
        deleted = deleted or await sandboxes.find(self.database, sandbox.id)
        if deleted and deleted.writes_volumes:
            await self._await_volumes_saved(deleted)
        elif deleted:
            removal = self.executor.spawn(deleted)
            await asyncio.wait([removal], timeout=self.settings.worker_outage_seconds)

    async def delete_each(self, ids: list[str]) -> list[Deletion]:
        """Delete these sandboxes. One that cannot be deleted does not stop the others."""
        errors: dict[str, str] = {}

        async def delete(sandbox_id: str) -> None:
            try:
                if sandbox := await sandboxes.find(self.database, sandbox_id):
                    await self.delete(sandbox)
            except FireyardError as error:
                errors[sandbox_id] = error.detail

        await for_each(ids, delete, _DELETES_AT_ONCE)
        return [Deletion(id=sandbox_id, error=errors.get(sandbox_id)) for sandbox_id in ids]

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
