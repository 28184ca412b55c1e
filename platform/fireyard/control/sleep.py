"""Pausing, suspending, resuming and rolling back.

Each waits for whatever is in flight, takes one step towards its goal, and looks again. So it does
not matter who else is asking, or how often.
"""

import asyncio

from fireyard.control.operations import Operations, require_alive
from fireyard.control.placement import (
    able_to_run,
    no_room,
    rank_hosts,
    shortlist,
    why_none_has_room,
)
from fireyard.control.settings import ControlSettings
from fireyard.control.workers import Workers
from fireyard.model.errors import Code, ConflictError, FireyardError, InvalidRequestError
from fireyard.model.sandboxes import ResumeSandbox, State
from fireyard.store import continuity, hosts, refusals, snapshots, transitions, volumes
from fireyard.store.checkpoints import CheckpointRow
from fireyard.store.database import Database
from fireyard.store.sandbox_rows import RESIDENT, OperationDetail, SandboxRow
from fireyard.store.snapshots import SnapshotRow

_ADVICE = "Ask an operator for such a host; or resume with `from_disk`, to keep only its files."
# A generation can be one that the host has already seen, if the database came from a backup.
_NO_ROOM = (Code.NO_CAPACITY, Code.STALE_GENERATION)
_HOST_FAULTS = (Code.RESTORE_FAILED, Code.STORAGE_FAILED)
_AWAITING_SECONDS = 0.2
_SUSPENDED = ((State.SUSPENDED, None), (State.SUSPENDED, "release"))


class Sleep:
    def __init__(
        self,
        database: Database,
        operations: Operations,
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
        while key is None or sandbox.last_rollback_key != key:
            if sandbox.operation:
                sandbox = await self._operations.settled(sandbox)
                continue
            source = await self._require_restorable(sandbox, checkpoint.snapshot_id)
            rewound = await self._rewind(sandbox, source, key)
            sandbox = rewound or await self._operations.get(sandbox.id)
            if rewound:
                break
        return await self.resume(sandbox, ResumeSandbox())

    async def _alive(self, sandbox: SandboxRow) -> SandboxRow:
        require_alive(sandbox)
        require_alive(sandbox := await self._operations.settled(sandbox))
        return sandbox

    async def _step(self, before: SandboxRow, begun: SandboxRow | None) -> SandboxRow:
        done = begun and await self._operations.see_through(begun)
        return done or await self._operations.get(before.id)

    async def _recover(self, sandbox: SandboxRow, from_disk: bool) -> SandboxRow:
        while (sandbox := await self._operations.settled(sandbox)).state == State.FAILED:
            if sandbox.snapshot_id is None:
                detail = f"Sandbox {sandbox.id} failed, and was never saved. {sandbox.reason}"
                raise ConflictError(Code.SANDBOX_FAILED, detail)
            source = await self._source(sandbox.snapshot_id)
            await self._able_hosts(sandbox, source, from_disk)
            sandbox = await self._rewind(sandbox, source) or await self._operations.get(sandbox.id)
        return sandbox

    async def _rewind(
        self, sandbox: SandboxRow, source: SnapshotRow, key: str | None = None
    ) -> SandboxRow | None:
        async with self._database.transaction() as together:
            if rewound := await transitions.rewind(together, sandbox, source.id, key):
                await volumes.publish(together, rewound, source.volumes)
            return rewound

    async def _restore(self, sandbox: SandboxRow, from_disk: bool) -> SandboxRow:
        await continuity.tick(self._database, self._settings.host_lost_seconds)
        if await continuity.awaits_a_host(self._database, self._settings.host_silence_seconds):
            # If this database is from a backup, the sandbox may be running on that host.
            await asyncio.sleep(_AWAITING_SECONDS)
            return await self._operations.get(sandbox.id)
        source = await self._source(sandbox.snapshot_id)
        able = await self._able_hosts(sandbox, source, from_disk)
        # Its last host has its own snapshot, and has fetched one that it was rolled back to.
        ranked = rank_hosts(able, sandbox.size, with_copy=sandbox.host)
        refusal: FireyardError = no_room(why_none_has_room(able, sandbox.size))
        for host in shortlist(ranked):
            try:
                begun = await transitions.begin_resume(self._database, sandbox, host, from_disk)
                return await self._step(sandbox, begun)
            except FireyardError as error:
                if error.code not in (*_NO_ROOM, *_HOST_FAULTS):
                    raise
                if refusal.code not in _HOST_FAULTS:
                    refusal = error if error.code in _HOST_FAULTS else no_room(error.detail)
            sandbox = await self._operations.settled(await self._operations.get(sandbox.id))
            if (sandbox.state, sandbox.snapshot_id) != (State.SUSPENDED, source.id):
                return sandbox
        if refusal.code == Code.NO_CAPACITY:
            await refusals.record(
                self._database, sandbox.project_id, sandbox.id, sandbox.size, is_resume=True
            )
        raise refusal

    async def _require_restorable(self, sandbox: SandboxRow, snapshot_id: str) -> SnapshotRow:
        """Find out now, while the present has not been given up for it."""
        source = await self._source(snapshot_id)
        fleet = await hosts.list_all(self._database, self._settings.host_silence_seconds)
        ready = [host for host in able_to_run(fleet, sandbox.size, source.traits) if host.is_ready]
        if not ready:
            raise no_room("No host is ready.")
        host = min(ready, key=lambda host: host.name != sandbox.host)
        await self._workers.fetch(host, source, sandbox.release)
        return source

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
