"""Resuming a sandbox that is paused, suspended or failed."""

import asyncio
from dataclasses import dataclass

from fireyard.control.sandboxes import rewind
from fireyard.control.sandboxes.checks import failed_error, require_not_quarantined
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.pause import Pauser
from fireyard.control.sandboxes.save import begin_disk_save
from fireyard.control.scheduling.scheduler import HOST_DECLINED, RESTORE_ERRORS, Scheduler
from fireyard.control.settings import ControlSettings
from fireyard.model.errors import Code, ConflictError, FireyardError
from fireyard.model.sandboxes import ResumeSandbox, State
from fireyard.store.database import Database
from fireyard.store.fleet import outages
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle import transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import snapshots

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Resumer:
    """Resumes sandboxes."""

    database: Database
    executor: Executor
    scheduler: Scheduler
    pauser: Pauser
    settings: ControlSettings

    async def resume(self, sandbox: SandboxRow, request: ResumeSandbox) -> SandboxRow:
        """Return once the sandbox is running. A failed sandbox needs `recover` or `from_disk`."""
        if sandbox.state == State.FAILED and request.recover:
            sandbox = await self._go_back_to_last_save(sandbox, request.from_disk)
        elif sandbox.state == State.FAILED and request.from_disk:
            sandbox = await self._boot_failed_disk(sandbox, request)
        while not sandbox.is_awake:
            sandbox = await self.executor.wait_until_usable(sandbox)
            if sandbox.state == State.PAUSED:
                require_size(sandbox, request)
                sandbox = await self.pauser.unpause(sandbox)
            elif sandbox.state == State.SUSPENDED:
                sandbox = await self._restore(sandbox, request)
        require_size(sandbox, request)
        return sandbox

    async def wake(self, sandbox: SandboxRow) -> SandboxRow:
        """Resume the sandbox because a request needs it, unless its idle policy forbids that."""
        if sandbox.idle.wake:
            return await self.resume(sandbox, ResumeSandbox())
        if not sandbox.is_awake:
            sandbox = await self.executor.wait_until_usable(sandbox)
        if not sandbox.is_awake:
            detail = (
                f"Sandbox {sandbox.id} is {sandbox.state}, and is set not to wake automatically. "
                f"Run `fireyard sandbox resume {sandbox.id}`."
            )
            raise ConflictError(Code.SANDBOX_ASLEEP, detail)
        return sandbox

    async def have_hosts_reported(self, sandbox: SandboxRow) -> bool:
        """Return False, after a short wait, while a silent host might be running the sandbox.

        That can happen after the database has been restored from a backup.
        """
        await outages.tick(self.database, self.settings.host_lost_seconds)
        if await outages.awaits_a_host(self.database, self.settings.host_silence_seconds):
            await asyncio.sleep(_POLL_SECONDS)
            return False
        await outages.require_every_host_heard(self.database, sandbox)
        return True

    async def _restore(self, sandbox: SandboxRow, request: ResumeSandbox) -> SandboxRow:
        """Start a VM from the sandbox's snapshot, trying hosts in turn."""
        if not await self.have_hosts_reported(sandbox):
            return await self.executor.get(sandbox.id)
        state, from_disk = sandbox.state, request.from_disk
        snapshot = await rewind.find_snapshot(self.database, sandbox, _snapshot_to_resume(sandbox))

        async def resume_on(host: HostRow) -> SandboxRow:
            nonlocal sandbox
            try:
                if request.new_size:
                    await snapshots.note_size(self.database, sandbox)
                resized = sandbox.model_copy(update=request.new_size)
                recorded = await transitions.begin_resume(self.database, resized, host, from_disk)
                return await self.executor.complete(sandbox, recorded)
            except FireyardError as error:
                if error.code in (*HOST_DECLINED, *RESTORE_ERRORS):
                    latest = await self.executor.get(sandbox.id)
                    sandbox = await self.executor.wait_until_idle(latest)
                    if (sandbox.state, _snapshot_to_resume(sandbox)) != (state, snapshot.id):
                        return sandbox  # Another request has changed the sandbox meanwhile.
                raise

        wanted = sandbox.model_copy(update=request.new_size)
        able = await self.scheduler.hosts_for_resume(wanted, snapshot, from_disk)
        return await self.scheduler.place_restore(wanted, snapshot, able, resume_on)

    async def _go_back_to_last_save(self, sandbox: SandboxRow, from_disk: bool) -> SandboxRow:
        """Turn a failed sandbox into a sandbox that is suspended at its last save."""
        are_volumes_saved = False
        while (sandbox := await self.executor.wait_until_idle(sandbox)).state == State.FAILED:
            if sandbox.snapshot_id is None:
                raise failed_error(sandbox, "failed, and was never saved")
            require_not_quarantined(sandbox)
            snapshot = await rewind.find_snapshot(self.database, sandbox, sandbox.snapshot_id)
            # This raises if no host can load the snapshot, before the failed disk is given up.
            await self.scheduler.hosts_for_resume(sandbox, snapshot, from_disk)
            if sandbox.writes_volumes and not are_volumes_saved:
                are_volumes_saved = await rewind.save_volumes(self.database, self.executor, sandbox)
            else:
                await rewind.rewind(self.database, sandbox, snapshot)
            sandbox = await self.executor.get(sandbox.id)
        return sandbox

    async def _boot_failed_disk(self, sandbox: SandboxRow, request: ResumeSandbox) -> SandboxRow:
        """Store the disk that a failed sandbox left on its host, then boot the disk."""
        while (sandbox := await self.executor.wait_until_idle(sandbox)).state == State.FAILED:
            require_not_quarantined(sandbox)
            if sandbox.disk_snapshot_id:
                sandbox = await self._restore(sandbox, request)
            elif sandbox.left_disk:
                recorded = await begin_disk_save(self.database, sandbox)
                sandbox = await self.executor.complete(sandbox, recorded)
            else:
                raise failed_error(sandbox, "failed, and its disk no longer exists")
        return sandbox


def require_size(sandbox: SandboxRow, request: ResumeSandbox) -> None:
    """Raise if the request asks for another size than that of the sandbox's existing VM."""
    if any(getattr(sandbox, name) != value for name, value in request.new_size.items()):
        detail = (
            f"Sandbox {sandbox.id} is {sandbox.state}, so its vCPUs and memory cannot change. "
            f"Run `fireyard sandbox suspend {sandbox.id}` first."
        )
        raise ConflictError(Code.SANDBOX_NOT_SUSPENDED, detail)


def _snapshot_to_resume(sandbox: SandboxRow) -> str | None:
    return sandbox.disk_snapshot_id or sandbox.snapshot_id
