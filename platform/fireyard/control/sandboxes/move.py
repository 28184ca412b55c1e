"""Moving a sandbox to another host with its processes alive.

While the guest still runs, the sandbox is saved and the new host downloads that save. The `move`
operation in `steps/move.py` then pauses the guest, and has only the last changes to copy.
"""

from contextlib import suppress
from dataclasses import dataclass

from fireyard.control.runtime.clock import Clock
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.save import begin_save, begin_with_snapshot
from fireyard.control.scheduling.rank import rank_destinations, shortlist
from fireyard.control.scheduling.scheduler import RESTORE_ERRORS, Scheduler, try_hosts
from fireyard.control.workers.client import Workers
from fireyard.model.errors import Code, FireyardError
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle import sandboxes, transitions
from fireyard.store.lifecycle.sandbox_rows import RESIDENT, OperationDetail, SandboxRow
from fireyard.store.storage import snapshots

_ROUNDS = 3
_SHORT_ROUND_SECONDS = 5


@dataclass(frozen=True)
class Mover:
    """Begins moves."""

    database: Database
    executor: Executor
    workers: Workers
    scheduler: Scheduler
    clock: Clock

    async def begin(
        self, sandbox: SandboxRow, current_host: HostRow, copies_ahead: bool
    ) -> SandboxRow | None:
        """Record a move to the best host that accepts. Return None if the sandbox has changed.

        Raises `NoHostError` if no host accepts. The move's snapshots count against no quota.
        """
        fleet = await self.scheduler.list_hosts()
        ranked = rank_destinations(fleet, current_host, sandbox.size, last_failed=sandbox.next_host)

        async def begin_on(host: HostRow) -> SandboxRow | None:
            nonlocal sandbox
            await self.workers.fetch_template(host, sandbox.release, sandbox.organisation_id)
            # A second attempt must not wait for the guest to flush. See `transitions.begin_move`.
            if copies_ahead and sandbox.next_host is None:
                sandbox = await self._copy_while_running(sandbox, host)
            if sandbox.state not in RESIDENT or sandbox.host != current_host.name:
                return None
            return await begin_with_snapshot(
                self.database,
                sandbox,
                lambda transaction, snapshot_id: transitions.begin_move(
                    transaction, sandbox, host, snapshot_id
                ),
            )

        return await try_hosts(
            shortlist(ranked), begin_on, also_skip=(*RESTORE_ERRORS, Code.HOST_UNREACHABLE)
        )

    async def _copy_while_running(self, sandbox: SandboxRow, host: HostRow) -> SandboxRow:
        """Copy the sandbox to `host`, again if that took long, and return its current row.

        A failure is ignored. The move takes a snapshot of its own, and reports its own failure.
        """
        for _ in range(_ROUNDS):
            began, is_copied = self.clock.monotonic(), False
            with suppress(FireyardError):
                is_copied = await self._copy_once(sandbox, host)
            sandbox = await sandboxes.find(self.database, sandbox.id) or sandbox
            if not is_copied or self.clock.monotonic() - began < _SHORT_ROUND_SECONDS:
                break
        return sandbox

    async def _copy_once(self, sandbox: SandboxRow, host: HostRow) -> bool:
        if sandbox.state != State.RUNNING:
            return False
        recorded = await begin_save(self.database, sandbox, OperationDetail(automatic="pre-copy"))
        saved = recorded and await self.executor.await_operation(recorded)
        if not (saved and (snapshot := await snapshots.find(self.database, saved.snapshot_id))):
            return False
        await self.workers.fetch(host, snapshot, sandbox.release, sandbox.organisation_id)
        return True
