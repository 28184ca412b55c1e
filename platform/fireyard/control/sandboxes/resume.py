"""Pausing, suspending, resuming and rolling back.

Each waits for whatever is in flight, takes one step towards its goal, and looks again. So it does
not matter who else is asking, or how often.
"""

import asyncio

from fireyard.control.sandboxes import failed_disks, rewind
from fireyard.control.sandboxes.executor import Executor, require_alive, require_not_quarantined
from fireyard.control.scheduling.rank import (
    able_to_run,
    no_capacity_error,
    rank_hosts,
    shortlist,
    why_none_has_room,
)
from fireyard.control.settings import ControlSettings
from fireyard.control.workers.client import Workers
from fireyard.model.errors import (
    Code,
    ConflictError,
    FireyardError,
    InvalidRequestError,
    UnavailableError,
)
from fireyard.model.sandboxes import ResumeSandbox, State
from fireyard.store.database import Database
from fireyard.store.fleet import hosts, outages, unmet_demand
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle import transitions
from fireyard.store.lifecycle.sandbox_rows import RESIDENT, OperationDetail, SandboxRow
from fireyard.store.storage import snapshots
from fireyard.store.storage.checkpoints import CheckpointRow
from fireyard.store.storage.snapshots import SnapshotRow

_ADVICE = "Ask an operator for such a host; or resume with `from_disk`, to keep only its files."
# A generation can be one that the host has already seen, if the database came from a backup.
_NO_ROOM = (Code.NO_CAPACITY, Code.STALE_GENERATION)
# A damaged object counts too, because another host may have a good copy.
_HOST_FAULTS = (Code.RESTORE_FAILED, Code.STORAGE_FAILED, Code.SNAPSHOT_DAMAGED)
_AWAITING_SECONDS = 0.2
_SUSPENDED = ((State.SUSPENDED, None), (State.SUSPENDED, "release"))


class Sleep:
    def __init__(
        self,
        database: Database,
        operations: Executor,
        workers: Workers,
        settings: ControlSettings,
    ) -> None:
        self._database = database
        self._operations = operations
        self._workers = workers
        self._settings = settings

    async def pause(self, sandbox: SandboxRow) -> SandboxRow:
        """One that is suspended stays so: it is already doing nothing."""
        while (sandbox := await self._alive(sandbox)).state == State.RUNNING:
            sandbox = await self._step(
                sandbox, await transitions.begin(self._database, sandbox, "pause")
            )
        return sandbox

    async def suspend(self, sandbox: SandboxRow) -> SandboxRow:
        while (sandbox.state, sandbox.operation) not in _SUSPENDED:
            if (sandbox := await self._alive(sandbox)).state in RESIDENT:
                sandbox = await self._step(sandbox, await self.begin_suspend(sandbox))
        return sandbox

    async def begin_suspend(
        self, sandbox: SandboxRow, only_if_idle: bool = False, is_rescue: bool = False
    ) -> SandboxRow | None:
        async with self._database.transaction() as together:
            return await self._operations.begin_save(
                together,
                sandbox,
                OperationDetail(),
                suspends=True,
                only_if_idle=only_if_idle,
                is_rescue=is_rescue,
            )

    async def resume(self, sandbox: SandboxRow, request: ResumeSandbox) -> SandboxRow:
        if sandbox.state == State.FAILED and request.recover:
            sandbox = await self._recover(sandbox, request.from_disk)
        elif sandbox.state == State.FAILED and request.from_disk:
            sandbox = await self._boot_left_disk(sandbox)
        while not sandbox.is_awake:
            sandbox = await self._alive(sandbox)
            if sandbox.state == State.PAUSED:
                sandbox = await self.unpause(sandbox)
            elif sandbox.state == State.SUSPENDED:
                sandbox = await self._restore(sandbox, request.from_disk)
        return sandbox

    async def wake(self, sandbox: SandboxRow) -> SandboxRow:
        """Resume it for some activity, unless its owner has said not to."""
        if sandbox.idle.wake:
            return await self.resume(sandbox, ResumeSandbox())
        if not sandbox.is_awake and not (sandbox := await self._alive(sandbox)).is_awake:
            detail = f"Sandbox {sandbox.id} is {sandbox.state}, and is set not to wake. Resume it."
            raise ConflictError(Code.SANDBOX_ASLEEP, detail)
        return sandbox

    async def unpause(self, sandbox: SandboxRow) -> SandboxRow:
        return await self._step(
            sandbox, await transitions.begin(self._database, sandbox, "unpause")
        )

    async def roll_back(
        self, sandbox: SandboxRow, checkpoint: CheckpointRow, idempotency_key: str | None
    ) -> SandboxRow:
        if (checkpoint.size, checkpoint.release_id) != (sandbox.size, sandbox.release_id):
            detail = (
                "checkpoint: it has another size or template. Create a sandbox from it instead."
            )
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "checkpoint")
        if (sandbox.volumes or checkpoint.volumes) and checkpoint.sandbox != sandbox.id:
            detail = "checkpoint: with volumes, a sandbox can go back only to one of its own."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "checkpoint")
        key = idempotency_key and f"{checkpoint.id} {idempotency_key}"
        are_volumes_saved = False
        while key is None or sandbox.last_rollback_key != key:
            if sandbox.operation:
                sandbox = await self._operations.settled(sandbox)
                continue
            require_not_quarantined(sandbox)
            if not (sandbox.holds_host or await self._have_hosts_reported(sandbox)):
                sandbox = await self._operations.get(sandbox.id)
                continue
            source = await self._source(checkpoint.snapshot_id)
            host = await self._fetch_for_rollback(sandbox, source)
            if sandbox.holds_host and host.name != sandbox.host:
                # Its present stays recoverable until it has room on the other host.
                await self._step(sandbox, await self.begin_suspend(sandbox, is_rescue=True))
            elif sandbox.writes_volumes and not are_volumes_saved:
                are_volumes_saved = await self._save_volumes(sandbox)
            elif begun := await rewind.rewind(self._database, sandbox, source, key, host):
                await self._try_resume(begun)
                sandbox = await self._operations.get(sandbox.id)
                break
            sandbox = await self._operations.get(sandbox.id)
        return await self.resume(sandbox, ResumeSandbox())

    async def _alive(self, sandbox: SandboxRow) -> SandboxRow:
        require_alive(sandbox)
        require_alive(sandbox := await self._operations.settled(sandbox))
        return sandbox

    async def _step(self, before: SandboxRow, begun: SandboxRow | None) -> SandboxRow:
        done = begun and await self._operations.see_through(begun)
        return done or await self._operations.get(before.id)

    async def _recover(self, sandbox: SandboxRow, from_disk: bool) -> SandboxRow:
        are_volumes_saved = False
        while (sandbox := await self._operations.settled(sandbox)).state == State.FAILED:
            if sandbox.snapshot_id is None:
                raise _cannot_resume(sandbox, "was never saved")
            require_not_quarantined(sandbox)
            source = await self._source(sandbox.snapshot_id)
            await self._able_hosts(sandbox, source, from_disk)
            if sandbox.writes_volumes and not are_volumes_saved:
                are_volumes_saved = await self._save_volumes(sandbox)
            else:
                await rewind.rewind(self._database, sandbox, source)
            sandbox = await self._operations.get(sandbox.id)
        return sandbox

    async def _boot_left_disk(self, sandbox: SandboxRow) -> SandboxRow:
        while (sandbox := await self._operations.settled(sandbox)).state == State.FAILED:
            require_not_quarantined(sandbox)
            if sandbox.disk_snapshot_id:
                sandbox = await self._restore(sandbox, from_disk=True)
            elif sandbox.left_disk:
                sandbox = await self._step(
                    sandbox, await failed_disks.begin(self._database, sandbox)
                )
            else:
                raise _cannot_resume(sandbox, "its disk no longer exists")
        return sandbox

    async def _save_volumes(self, sandbox: SandboxRow) -> bool:
        return await rewind.save_volumes(self._database, self._operations, sandbox)

    async def _have_hosts_reported(self, sandbox: SandboxRow) -> bool:
        """Return False, after a short wait, while a silent host might be running the sandbox.

        That can be so if this database was restored from a backup.
        """
        await outages.tick(self._database, self._settings.host_lost_seconds)
        if await outages.awaits_a_host(self._database, self._settings.host_silence_seconds):
            await asyncio.sleep(_AWAITING_SECONDS)
            return False
        await outages.require_every_host_heard(self._database, sandbox)
        return True

    async def _restore(self, sandbox: SandboxRow, from_disk: bool) -> SandboxRow:
        if not await self._have_hosts_reported(sandbox):
            return await self._operations.get(sandbox.id)
        state = sandbox.state
        source = await self._source(sandbox.disk_snapshot_id or sandbox.snapshot_id)
        able = await self._able_hosts(sandbox, source, from_disk)
        errors: list[FireyardError] = []
        for host in _order_hosts(able, sandbox, source):
            try:
                begun = await transitions.begin_resume(self._database, sandbox, host, from_disk)
                return await self._step(sandbox, begun)
            except FireyardError as error:
                if error.code not in (*_NO_ROOM, *_HOST_FAULTS):
                    raise
                errors.append(error)
            sandbox = await self._operations.settled(await self._operations.get(sandbox.id))
            if (sandbox.state, sandbox.disk_snapshot_id or sandbox.snapshot_id) != (
                state,
                source.id,
            ):
                return sandbox
        raise await self._give_up(sandbox, able, errors)

    async def _try_resume(self, begun: SandboxRow) -> None:
        """Carry out a resume, ignoring a failure that another host may not have."""
        try:
            await self._operations.see_through(begun)
        except FireyardError as error:
            if error.code not in (*_NO_ROOM, *_HOST_FAULTS):
                raise

    async def _fetch_for_rollback(self, sandbox: SandboxRow, source: SnapshotRow) -> HostRow:
        """Return a host that has room for the sandbox and a good copy of the snapshot."""
        fleet = await hosts.list_all(self._database, self._settings.host_silence_seconds)
        able = able_to_run(fleet, sandbox.size, source.traits)
        if sandbox.holds_host and sandbox.host_is_lost:
            detail = f"Sandbox {sandbox.id} may still be running on {sandbox.host}, which is lost."
            raise UnavailableError(Code.HOST_UNREACHABLE, detail)
        own = [host for host in able if sandbox.holds_host and host.name == sandbox.host]
        others = [host for host in able if host not in own]
        errors: list[FireyardError] = []
        for host in own + _order_hosts(others, sandbox, source):
            try:
                await self._workers.fetch(host, source, sandbox.release, sandbox.organisation_id)
            except FireyardError as error:
                if error.code not in (*_NO_ROOM, *_HOST_FAULTS):
                    raise
                errors.append(error)
            else:
                return host
        raise await self._give_up(sandbox, able, errors)

    async def _give_up(
        self, sandbox: SandboxRow, able: list[HostRow], errors: list[FireyardError]
    ) -> FireyardError:
        """Return the error that says most about why no host took the sandbox."""
        if faults := [error for error in errors if error.code in _HOST_FAULTS]:
            return faults[0]
        await unmet_demand.record(
            self._database, sandbox.project_id, sandbox.id, sandbox.size, is_resume=True
        )
        return no_capacity_error(
            errors[-1].detail if errors else why_none_has_room(able, sandbox.size)
        )

    async def _able_hosts(
        self, sandbox: SandboxRow, source: SnapshotRow, from_disk: bool
    ) -> list[hosts.HostRow]:
        fleet = await hosts.list_all(self._database, self._settings.host_silence_seconds)
        return able_to_run(fleet, sandbox.size, None if from_disk else source.traits, _ADVICE)

    async def _source(self, snapshot_id: str | None) -> SnapshotRow:
        source = await snapshots.find(self._database, snapshot_id)
        if source is None:
            raise ConflictError(Code.SNAPSHOT_DAMAGED, "Its snapshot has just been deleted.")
        return source


def _order_hosts(able: list[HostRow], sandbox: SandboxRow, source: SnapshotRow) -> list[HostRow]:
    """Return the hosts to try, starting with those that are likely to have the snapshot.

    The host that made a snapshot has it. The sandbox's last host may have fetched it, or may only
    be where a resume last failed.
    """
    ranked = rank_hosts(able, sandbox.size, with_copy=sandbox.host)
    ranked.sort(key=lambda host: (not host.has_gateway, host.name != source.host))
    return shortlist(ranked)


def _cannot_resume(sandbox: SandboxRow, why: str) -> ConflictError:
    ways_back = failed_disks.describe_ways_back(sandbox)
    detail = f"Sandbox {sandbox.id} failed, and {why}. {sandbox.reason} {ways_back}"
    return ConflictError(Code.SANDBOX_FAILED, detail.strip())
