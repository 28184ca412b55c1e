"""Moving a sandbox to another host with its processes alive. `steps/move.py` does the work."""

from dataclasses import dataclass

from fireyard.control.sandboxes.save import begin_with_snapshot
from fireyard.control.scheduling.rank import rank_destinations, shortlist
from fireyard.control.scheduling.scheduler import RESTORE_ERRORS, Scheduler, try_hosts
from fireyard.control.workers.client import Workers
from fireyard.model.errors import Code
from fireyard.store.database import Database
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle import transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


@dataclass(frozen=True)
class Mover:
    """Begins moves."""

    database: Database
    workers: Workers
    scheduler: Scheduler

    async def begin(self, sandbox: SandboxRow, current_host: HostRow) -> SandboxRow | None:
        """Record a move to the best host that accepts. Return None if the sandbox has changed.

        Raises `NoHostError` if no host accepts. The move's snapshot is temporary, so it counts
        against no quota.
        """
        fleet = await self.scheduler.list_hosts()
        ranked = rank_destinations(fleet, current_host, sandbox.size, last_failed=sandbox.next_host)
        return await try_hosts(
            shortlist(ranked),
            lambda host: self._begin_on(sandbox, host),
            also_skip=(*RESTORE_ERRORS, Code.HOST_UNREACHABLE),
        )

    async def _begin_on(self, sandbox: SandboxRow, host: HostRow) -> SandboxRow | None:
        # Fetch the template first, while the sandbox still runs.
        await self.workers.fetch_template(host, sandbox.release, sandbox.organisation_id)
        return await begin_with_snapshot(
            self.database,
            sandbox,
            lambda transaction, snapshot_id: transitions.begin_move(
                transaction, sandbox, host, snapshot_id
            ),
        )
