"""Carrying out the operation that a sandbox's row records.

A request records an operation in one statement, and then asks for it to be finished. Finishing is
safe to do twice and from any replica, which is all that recovery needs. If the worker refuses, the
operation is undone. If the worker is silent, it stays recorded: the deed may have been done.
"""

import asyncio
import logging
import time
from contextlib import suppress

from fireyard.control.egress.enforcement import Egress
from fireyard.control.runtime.background import Background
from fireyard.control.runtime.metrics import observed
from fireyard.control.sandboxes import failed_disks
from fireyard.control.sandboxes.move import Moves
from fireyard.control.sandboxes.steps import volume_saves
from fireyard.control.sandboxes.steps.launch import Launcher
from fireyard.control.settings import ControlSettings
from fireyard.control.workers.client import Workers
from fireyard.control.workers.liveness import HostSilentError
from fireyard.model.errors import (
    Code,
    ConflictError,
    FireyardError,
    NotFoundError,
    UnavailableError,
)
from fireyard.model.sandboxes import State
from fireyard.model.snapshots import CaptureRequest
from fireyard.serving.logs import about
from fireyard.store.database import Database
from fireyard.store.lifecycle import events, sandboxes, transitions
from fireyard.store.lifecycle.sandbox_rows import (
    Operation,
    OperationDetail,
    SandboxRow,
    quarantined_error,
)
from fireyard.store.storage import checkpoints, snapshots

log = logging.getLogger(__name__)

Finishing = asyncio.Task[SandboxRow | None]

_RETRY_SECONDS = 0.2
_CONFIRMATION_SHARE = 1 / 3
_OUTAGES = (Code.HOST_UNREACHABLE, Code.DATABASE_UNAVAILABLE)


class Executor:
    def __init__(
        self,
        database: Database,
        workers: Workers,
        egress: Egress,
        starts: Launcher,
        moves: Moves,
        background: Background,
        settings: ControlSettings,
    ) -> None:
        self._database = database
        self._workers = workers
        self._egress = egress
        self._starts = starts
        self._moves = moves
        self._background = background
        self._settings = settings
        self._finishing: dict[tuple[str, int], Finishing] = {}

    async def get(self, sandbox_id: str) -> SandboxRow:
        """For one who has already been let in."""
        sandbox = await sandboxes.find(self._database, sandbox_id)
        if sandbox is None or sandbox.state == State.DELETED:
            raise deleted_error(sandbox_id)
        return sandbox

    def finish(self, sandbox: SandboxRow) -> Finishing:
        """The task's result is None if another replica, or another request, got there first."""
        is_forking = sandbox.operation == "create" and sandbox.fork_id
        key = (f"fork {sandbox.fork_id}", 0) if is_forking else (sandbox.id, sandbox.sequence)
        if key not in self._finishing:
            work = self._start_children if is_forking else self._carry_out
            self._finishing[key] = self._background.start(observed(sandbox, work))
            self._finishing[key].add_done_callback(lambda _: self._finishing.pop(key))
        return self._finishing[key]

    async def see_through(self, sandbox: SandboxRow) -> SandboxRow | None:
        """Finish it, waiting a while for a worker that is away. Raises if it was undone."""
        deadline = None
        while True:
            try:
                return await asyncio.shield(self.finish(sandbox))
            except HostSilentError:
                raise
            except UnavailableError as error:
                deadline = deadline or time.monotonic() + self._settings.worker_outage_seconds
                if error.code not in _OUTAGES or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)
            with suppress(UnavailableError):  # The worker may be back at another address.
                latest = await sandboxes.find(self._database, sandbox.id)
                if latest is None or latest.sequence != sandbox.sequence:
                    return None
                sandbox = latest

    async def settled(self, sandbox: SandboxRow) -> SandboxRow:
        """Wait for another request's operation, however that ends."""
        while sandbox.operation:
            try:
                await self.see_through(sandbox)
            except FireyardError:
                if (await self.get(sandbox.id)).sequence == sandbox.sequence:
                    raise
            sandbox = await self.get(sandbox.id)
        return sandbox

    async def begin_save(
        self,
        database: Database,
        sandbox: SandboxRow,
        detail: OperationDetail,
        suspends: bool = False,
        only_if_idle: bool = False,
        is_rescue: bool = False,
    ) -> SandboxRow | None:
        """Record a save or a suspend. `database` must be in a transaction.

        A rescue goes ahead whatever the quota, and even if the guest does not flush its disks.
        """
        detail = detail.model_copy(update={"is_forced": is_rescue})
        if detail.is_durable and not is_rescue:
            await snapshots.require_quota(database, sandbox.organisation_id, sandbox.snapshot_id)
        snapshot_id = await snapshots.add(database, sandbox)
        begun = await transitions.begin(
            database, sandbox, "suspend" if suspends else "save", detail, snapshot_id, only_if_idle
        )
        if begun is None:
            await snapshots.forget(database, snapshot_id)
        return begun

    async def save(self, sandbox: SandboxRow) -> SandboxRow:
        """Make the present its last durable point, which its `snapshot_id` then names."""
        while True:
            require_alive(sandbox := await self.settled(sandbox))
            if sandbox.state == State.SUSPENDED:
                return sandbox
            async with self._database.transaction() as together:
                begun = await self.begin_save(together, sandbox, OperationDetail())
            done = begun and await self.see_through(begun)
            sandbox = done or await self.get(sandbox.id)
            if begun and sandbox.snapshot_id == begun.pending_snapshot_id:
                return sandbox

    async def confirm_running(self, sandbox: SandboxRow) -> None:
        """Raise unless the host promptly confirms that the sandbox's VM is alive."""
        try:
            async with asyncio.timeout(self._settings.host_silence_seconds * _CONFIRMATION_SHARE):
                await self._workers.unpause(sandbox)  # For a running VM, this only checks.
        except TimeoutError:
            raise HostSilentError(sandbox.host) from None
        except ConflictError as error:
            if error.code != Code.STALE_GENERATION:  # Otherwise a later request has reached the VM.
                raise

    async def fail(self, sandbox: SandboxRow, reason: str) -> None:
        if failed := await transitions.fail(self._database, sandbox, reason):
            log.warning("sandbox %s failed: %r", sandbox.id, failed.reason, extra=about(sandbox.id))
            self.finish(failed)

    async def _carry_out(self, sandbox: SandboxRow) -> SandboxRow | None:
        match sandbox.operation:
            case None:
                return sandbox
            case "stop" | "release" | "delete":
                if sandbox.operation != "release" and sandbox.writes_volumes:
                    await volume_saves.detach(self._database, self._workers, sandbox)
                stops = sandbox.operation == "stop"
                await (self._workers.stop if stops else self._workers.remove)(sandbox)
                return await transitions.finish_release(self._database, sandbox)
        try:
            done = await self._attempt(sandbox)
        except FireyardError as error:
            if not await self._undo(sandbox, error):
                return None
            if (sandbox.operation, error.code) == ("resume", Code.SANDBOX_FAILED):
                detail = f"Sandbox {sandbox.id} is still {sandbox.state}. {error.detail}"
                raise ConflictError(Code.RESTORE_FAILED, detail) from error
            raise
        return await self._follow_up(done)

    async def _attempt(self, sandbox: SandboxRow) -> SandboxRow | None:
        match sandbox.operation:
            case "pause":
                await self._workers.pause(sandbox)
                return await transitions.finish_pause(self._database, sandbox)
            case "unpause":
                if sandbox.is_egress_behind:  # Its first connection should meet the right rules.
                    with suppress(UnavailableError):
                        await asyncio.shield(self._egress.push(sandbox))
                await self._workers.unpause(sandbox)
                return await transitions.finish_unpause(self._database, sandbox)
            case "save" if sandbox.state == State.FAILED:
                return await failed_disks.carry_out(self._database, self._workers, sandbox)
            case "save" | "suspend":
                return await self._save(sandbox)
            case "move":
                return await self._moves.carry_out(sandbox)
        await self._starts.start(sandbox)
        return await transitions.finish_start(self._database, sandbox)

    async def _undo(self, sandbox: SandboxRow, error: FireyardError) -> bool:
        """Returns whether `error` still says something of the sandbox."""
        # A new sandbox has done nothing yet, so it may be given up on a host that is silent.
        is_new = sandbox.operation == "create"
        if error.code == Code.DATABASE_UNAVAILABLE or (error.code in _OUTAGES and not is_new):
            return True
        if error.code == Code.SANDBOX_FAILED and sandbox.operation != "resume":
            await self.fail(sandbox, error.detail)
            return False
        if is_new:
            undone = await transitions.undo_create(self._database, sandbox)
        else:
            pause = self._settings.save_retry_seconds
            undone = await transitions.undo(self._database, sandbox, _after(sandbox), pause)
        if undone:
            log.warning(
                "%s of sandbox %s was undone: %r", sandbox.operation, sandbox.id, error.detail
            )
            detail = f"A {sandbox.operation} failed. {error.detail}"
            await events.add(self._database, sandbox.id, "undone", detail)
        return await self._follow_up(undone) is not None

    async def _follow_up(self, sandbox: SandboxRow | None) -> SandboxRow | None:
        """What is left to do is recorded, so the caller need not hear if it must wait."""
        if sandbox is None:
            return None
        with suppress(FireyardError):
            if sandbox.operation:
                return await asyncio.shield(self.finish(sandbox)) or sandbox
            return await self._egress.enforce(sandbox) if sandbox.is_egress_behind else sandbox
        return sandbox

    async def _save(self, sandbox: SandboxRow) -> SandboxRow | None:
        detail = sandbox.operation_detail
        order = CaptureRequest(
            snapshot_id=str(sandbox.pending_snapshot_id),
            stays_paused=sandbox.operation == "suspend",
            is_durable=detail.is_durable,
            is_forced=detail.is_forced,
        )
        captured = await self._workers.capture(sandbox, order)
        base_object = await snapshots.note_captured(self._database, captured, detail.is_durable)
        stored = None
        if base_object:
            await volume_saves.store_captured(self._database, self._workers, sandbox, captured)
            stored = await self._workers.store(sandbox, captured.id, base_object)
        async with self._database.transaction() as together:
            if not (saved := await transitions.finish_save(together, sandbox)):
                return None
            if stored:
                await snapshots.note_stored(together, sandbox, stored)
                await volume_saves.publish_captured(together, saved, captured)
            if detail.checkpoint_id and detail.checkpoint_name:
                await checkpoints.add(together, saved, detail.checkpoint_id, detail.checkpoint_name)
            return await sandboxes.find(together, sandbox.id)

    async def _start_children(self, child: SandboxRow) -> None:
        """All of a fork's children start, or none does."""
        database = self._database
        everyone = await sandboxes.list_children(database, str(child.fork_id))
        children = [child for child in everyone if child.state == State.CREATING]
        if children and any(sibling.state == State.FAILED for sibling in everyone):
            lost = UnavailableError(Code.HOST_UNREACHABLE, "A child's host was lost. Try again.")
            return await self._withdraw([s for s in everyone if s.state != State.DELETED], lost)
        try:
            parent = await sandboxes.find(database, str(child.parent))
            if parent and child.snapshot_id and parent.pending_snapshot_id == child.snapshot_id:
                await self.see_through(parent)
            starts = map(self._starts.start, children)
            for outcome in await asyncio.gather(*starts, return_exceptions=True):
                # A child that its owner has just deleted does not take the others with it.
                if outcome and getattr(outcome, "code", None) != Code.STALE_GENERATION:
                    raise outcome
        except FireyardError as error:
            if error.code == Code.DATABASE_UNAVAILABLE:
                raise
            return await self._withdraw(children, error)
        async with database.transaction() as together:
            started = [await transitions.finish_start(together, child) for child in children]
        await asyncio.gather(*map(self._follow_up, started))
        return None

    async def _withdraw(self, children: list[SandboxRow], error: FireyardError) -> None:
        """Raises, unless someone else has already settled them."""
        async with self._database.transaction() as together:
            withdrawn = [await transitions.undo_create(together, child) for child in children]
        await asyncio.gather(*map(self._follow_up, withdrawn))
        if not any(withdrawn):
            return
        if error.code == Code.SANDBOX_FAILED:
            raise ConflictError(Code.RESTORE_FAILED, f"A child failed. {error.detail}") from error
        raise error


def _after(sandbox: SandboxRow) -> Operation | None:
    if sandbox.operation == "resume":
        return "release"
    may_be_paused = sandbox.operation in ("pause", "suspend", "move")
    return "unpause" if may_be_paused and sandbox.state == State.RUNNING else None


def deleted_error(sandbox_id: str) -> NotFoundError:
    return NotFoundError(Code.SANDBOX_NOT_FOUND, f"Sandbox {sandbox_id} was deleted.")


def require_alive(sandbox: SandboxRow) -> None:
    if sandbox.state == State.DELETED:
        raise deleted_error(sandbox.id)
    if sandbox.state == State.FAILED:
        ways_back = failed_disks.describe_ways_back(sandbox)
        detail = f"Sandbox {sandbox.id} failed. {sandbox.reason} {ways_back}"
        raise ConflictError(Code.SANDBOX_FAILED, detail.strip())


def require_not_quarantined(sandbox: SandboxRow) -> None:
    if sandbox.quarantine:
        raise quarantined_error(sandbox.id)
