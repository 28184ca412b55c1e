"""Moving a sandbox to another host, with its processes alive.

It is paused and stored, and a copy is started elsewhere. One statement then makes the copy the
sandbox. Until that, the source is whole and the copy has done nothing, so the move can be undone.
"""

from fireyard.control.runtime.background import Background
from fireyard.control.sandboxes.steps import volume_saves
from fireyard.control.sandboxes.steps.launch import Launcher
from fireyard.control.settings import ControlSettings
from fireyard.control.workers.client import Workers
from fireyard.model.errors import Code, ConflictError, FireyardError
from fireyard.model.snapshots import CaptureRequest, Restore, SnapshotSource
from fireyard.store.database import Database
from fireyard.store.fleet import hosts
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.leadership import require_no_replica_older_than
from fireyard.store.lifecycle import sandboxes, transitions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import snapshots

_KNOWN_SINCE_SCHEMA = 4


class Moves:
    def __init__(
        self,
        database: Database,
        workers: Workers,
        starts: Launcher,
        background: Background,
        settings: ControlSettings,
    ) -> None:
        self._database = database
        self._workers = workers
        self._starts = starts
        self._background = background
        self._settings = settings

    async def begin(self, sandbox: SandboxRow, destination: HostRow) -> SandboxRow | None:
        """Its snapshot lasts only for the move, and so counts against no quota."""
        await require_no_replica_older_than(self._database, _KNOWN_SINCE_SCHEMA, "moves")
        # The template is fetched while the sandbox still runs.
        await self._workers.fetch_template(destination, sandbox.release, sandbox.organisation_id)
        async with self._database.transaction() as together:
            snapshot_id = await snapshots.add(together, sandbox)
            begun = await transitions.begin_move(together, sandbox, destination, snapshot_id)
            if begun is None:
                await snapshots.forget(together, snapshot_id)
            return begun

    async def carry_out(self, sandbox: SandboxRow) -> SandboxRow | None:
        restore = Restore(source=await self._store(sandbox), is_continuation=True)
        while True:
            await self._start_copy(sandbox, restore)
            if moved := await transitions.finish_move(self._database, sandbox):
                # If this fails, the host is told again at its next heartbeat.
                self._background.start(self._workers.remove(sandbox))
                return moved
            latest = await sandboxes.find(self._database, sandbox.id)
            if latest is None or latest.sequence != sandbox.sequence:
                return None
            sandbox = latest  # Its egress settings have changed, and the copy must have them.

    async def _store(self, sandbox: SandboxRow) -> SnapshotSource:
        snapshot_id = str(sandbox.pending_snapshot_id)
        order = CaptureRequest(
            snapshot_id=snapshot_id,
            stays_paused=True,
            is_durable=True,
            is_forced=sandbox.operation_detail.is_forced,
        )
        captured = await self._workers.capture(sandbox, order)
        base_object = await snapshots.note_captured(self._database, captured, will_be_stored=True)
        if base_object is None:
            raise ConflictError(Code.STALE_GENERATION, "The move is already over.")
        await volume_saves.store_captured(self._database, self._workers, sandbox, captured)
        stored = await self._workers.store(sandbox, snapshot_id, base_object)
        return SnapshotSource(**vars(captured), **vars(stored), base_object=base_object)

    async def _start_copy(self, sandbox: SandboxRow, restore: Restore) -> None:
        """Whatever goes wrong here is no fault of the sandbox, and must not make it wait."""
        silence, name = self._settings.host_silence_seconds, str(sandbox.next_host)
        cause = "It has ended."
        if host := await hosts.find(self._database, silence, name):
            place = {"host": name, "host_url": host.url, "generation": sandbox.copy_generation}
            try:
                return await self._starts.start_copy(sandbox.model_copy(update=place), restore)
            except FireyardError as error:
                if error.code == Code.DATABASE_UNAVAILABLE:
                    raise
                cause = error.detail
        raise ConflictError(Code.RESTORE_FAILED, f"Host {name} did not take it. {cause}")
