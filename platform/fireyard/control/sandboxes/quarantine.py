"""Quarantine: cut a sandbox's network, pause it, and keep a checkpoint as evidence.

The sandbox is marked first, in one SQL statement. Any replica can finish the rest from that mark.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass

from fireyard.control.egress.enforcement import Egress
from fireyard.control.sandboxes.checkpoint import Checkpoints
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.pause import Pauser
from fireyard.model.errors import Code, ForbiddenError, UnavailableError
from fireyard.model.ids import derived_id
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.lifecycle import quarantines
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quarantines:
    """Imposes and lifts quarantines."""

    database: Database
    executor: Executor
    egress: Egress
    pauser: Pauser
    checkpoints: Checkpoints

    async def mark(self, caller: Caller, sandbox: SandboxRow, reason: str) -> SandboxRow:
        """Begin a quarantine. A controller finishes the quarantine if the caller does not."""
        while not (
            marked := await quarantines.impose(
                self.database, sandbox.id, reason, caller.is_operator
            )
        ):
            await self.executor.wait_until_idle(await self.executor.get(sandbox.id))
        log.warning("sandbox %s is quarantined: %r", sandbox.id, reason)
        return marked

    async def impose(self, caller: Caller, sandbox: SandboxRow, reason: str) -> SandboxRow:
        """Quarantine the sandbox, and return once the evidence is stored."""
        marked = await self.mark(caller, sandbox, reason)
        try:
            await self.finish(marked)
        except UnavailableError as error:
            detail = (
                f"Sandbox {sandbox.id} is marked as quarantined, but is not yet paused and saved. "
                f"Fireyard keeps trying. {error.detail}"
            )
            raise UnavailableError(error.code, detail) from error
        return await self.executor.get(sandbox.id)

    async def finish(self, sandbox: SandboxRow) -> None:
        """Cut the network of a marked sandbox, pause it, and checkpoint it. Safe to repeat."""
        if sandbox.quarantine is None or sandbox.state == State.FAILED:
            return  # A failed sandbox's disk stays on its host as the evidence.
        name = "evidence-" + derived_id(sandbox.id, sandbox.quarantine.at.isoformat())
        self.egress.push(sandbox)  # The pause may wait for another operation. The push does not.
        sandbox = await self.pauser.pause(sandbox)
        with suppress(UnavailableError):  # The push is retried, and a paused VM sends nothing.
            sandbox = await self.egress.enforce(sandbox)
        evidence = await self.checkpoints.create(sandbox, name, name, is_forced=True)
        await quarantines.note_evidence(self.database, sandbox.id, evidence.id)

    async def lift(self, caller: Caller, sandbox: SandboxRow) -> SandboxRow:
        """End the quarantine, and restore the sandbox's network policy."""
        if lifted := await quarantines.lift(self.database, sandbox.id, caller.is_operator):
            return await self.egress.enforce(lifted)
        detail = (
            f"An operator quarantined sandbox {sandbox.id}, so only an operator can release it."
        )
        raise ForbiddenError(Code.FORBIDDEN, detail)
