"""Changing a sandbox's settings, such as its labels, idle policy or network policy."""

from dataclasses import dataclass

from fireyard.control.egress.enforcement import Egress
from fireyard.control.sandboxes.checks import deleted_error
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.resize import Resizer
from fireyard.model.sandboxes import UpdateSandbox
from fireyard.store.database import Database
from fireyard.store.lifecycle import sandboxes
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


@dataclass(frozen=True)
class Updater:
    """Updates sandboxes."""

    database: Database
    executor: Executor
    egress: Egress
    resizer: Resizer

    async def update(
        self, sandbox: SandboxRow, changes: UpdateSandbox, key_id: str | None
    ) -> SandboxRow:
        """Check the changes that an API key asks for, and apply them."""
        owners = (sandbox.id, sandbox.project_id, sandbox.organisation_id)
        if network := changes.network:
            await self.egress.checks.require_usable(
                network.policy, sandbox.network_ceiling, *owners
            )
        await self.egress.require_known(changes.credentials, *owners)
        if changes.disk_mib:
            sandbox = await self.resizer.grow_disk(sandbox, changes.disk_mib)
        return await self.apply(sandbox, changes, key_id)

    async def apply(
        self, sandbox: SandboxRow, changes: UpdateSandbox, key_id: str | None
    ) -> SandboxRow:
        """Store the changes. Return only when the gateway enforces any new egress settings."""
        if not (updated := await sandboxes.update(self.database, sandbox.id, changes, key_id)):
            raise deleted_error(sandbox.id)
        if not changes.changes_egress:
            return updated
        if updated.operation in ("create", "resume"):  # The VM is starting with the old settings.
            updated = await self.executor.wait_until_idle(updated)
        return await self.egress.enforce(updated)
