"""Rolling a sandbox back to a checkpoint or a step.

The current state is given up only after a host with capacity holds a verified copy of the
snapshot. So a rollback that cannot succeed loses nothing.
"""

from dataclasses import dataclass

from fireyard.control.sandboxes import rewind
from fireyard.control.sandboxes.checks import require_not_quarantined
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.history import History
from fireyard.control.sandboxes.resume import Resumer
from fireyard.control.sandboxes.suspend import Suspender
from fireyard.control.scheduling.rank import able_to_run
from fireyard.control.scheduling.scheduler import HOST_DECLINED, RESTORE_ERRORS, Scheduler
from fireyard.control.workers.client import Workers
from fireyard.model.errors import Code, FireyardError, InvalidRequestError, UnavailableError
from fireyard.model.sandboxes import ResumeSandbox
from fireyard.store.database import Database
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.history.steps import StoredStep
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage.checkpoints import CheckpointRow
from fireyard.store.storage.snapshots import SnapshotRow


@dataclass(frozen=True)
class Rollbacks:
    """Rolls sandboxes back."""

    database: Database
    executor: Executor
    scheduler: Scheduler
    workers: Workers
    suspender: Suspender
    resumer: Resumer
    history: History

    async def roll_back(
        self, sandbox: SandboxRow, target: CheckpointRow | StoredStep, idempotency_key: str | None
    ) -> SandboxRow:
        """Return once the sandbox is running from the checkpoint or step."""
        name = target.id if isinstance(target, CheckpointRow) else target.step
        key = idempotency_key and f"{name} {idempotency_key}"
        await self.history.await_captures(sandbox)
        are_volumes_saved = False
        while key is None or sandbox.last_rollback_key != key:
            if sandbox.operation:
                sandbox = await self.executor.wait_until_idle(sandbox)
                continue
            if isinstance(target, CheckpointRow):
                _require_compatible(sandbox, target)
            else:
                _require_same_size(sandbox, target)
            require_not_quarantined(sandbox)
            if not (sandbox.holds_host or await self.resumer.have_hosts_reported(sandbox)):
                sandbox = await self.executor.get(sandbox.id)
                continue
            snapshot = await rewind.find_snapshot(self.database, sandbox, target.snapshot_id)
            host = await self._fetch_snapshot(sandbox, snapshot)
            if sandbox.holds_host and host.name != sandbox.host:
                # Suspending keeps the current state recoverable until the other host has capacity.
                recorded = await self.suspender.begin(sandbox, is_forced=True)
                await self.executor.complete(sandbox, recorded)
            elif sandbox.writes_volumes and not are_volumes_saved:
                are_volumes_saved = await rewind.save_volumes(self.database, self.executor, sandbox)
            elif recorded := await rewind.rewind(self.database, sandbox, snapshot, key, host):
                await self._try_resume(recorded)
                sandbox = await self.executor.get(sandbox.id)
                break
            sandbox = await self.executor.get(sandbox.id)
        return await self.resumer.resume(sandbox, ResumeSandbox())

    async def _fetch_snapshot(self, sandbox: SandboxRow, snapshot: SnapshotRow) -> HostRow:
        """Return a host that has capacity for the sandbox and a verified copy of the snapshot."""
        able = able_to_run(await self.scheduler.list_hosts(), sandbox.size, snapshot.traits)
        if sandbox.holds_host and sandbox.host_is_lost:
            detail = (
                f"Sandbox {sandbox.id} may still be running on {sandbox.host}, which is lost. "
                f"Retry when the host is back, or after `fireyard fleet fence {sandbox.host}`."
            )
            raise UnavailableError(Code.HOST_UNREACHABLE, detail)

        async def fetch_to(host: HostRow) -> HostRow:
            await self.workers.fetch(host, snapshot, sandbox.release, sandbox.organisation_id)
            return host

        return await self.scheduler.place_restore(sandbox, snapshot, able, fetch_to)

    async def _try_resume(self, recorded: SandboxRow) -> None:
        """Run the recorded resume, ignoring a failure that might not happen on another host."""
        try:
            await self.executor.await_operation(recorded)
        except FireyardError as error:
            if error.code not in (*HOST_DECLINED, *RESTORE_ERRORS):
                raise


def _require_same_size(sandbox: SandboxRow, step: StoredStep) -> None:
    size = step.settings.size
    if (size.vcpus, size.memory_mib) != (sandbox.vcpus, sandbox.memory_mib):
        detail = (
            f"step: sandbox {sandbox.id} has been resized since step {step.step}. "
            f"Run `fireyard sandbox fork {sandbox.id} --step {step.step}` instead."
        )
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "step")


def _require_compatible(sandbox: SandboxRow, checkpoint: CheckpointRow) -> None:
    # A disk that has grown since the checkpoint grows again after the rollback.
    size = checkpoint.size.model_copy(
        update={"disk_mib": max(checkpoint.disk_mib, sandbox.disk_mib)}
    )
    if (size, checkpoint.release_id) != (sandbox.size, sandbox.release_id):
        problem = f"has another size or template than sandbox {sandbox.id}"
    elif (sandbox.volumes or checkpoint.volumes) and checkpoint.sandbox != sandbox.id:
        problem = "is from another sandbox, and one of the two sandboxes has volumes"
    else:
        return
    detail = (
        f"checkpoint: {checkpoint.id} {problem}. "
        f"Run `fireyard sandbox create --checkpoint {checkpoint.id}` instead."
    )
    raise InvalidRequestError(Code.INVALID_REQUEST, detail, "checkpoint")
