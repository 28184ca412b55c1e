"""Saving the steps of a sandbox with history.

A step is not one of the sandbox's operations, because a command must not wait for an unrelated
upload. The step's own row records the work, so any replica can do it, any number of times.
"""

import asyncio
from contextlib import suppress
from functools import partial

from fireyard.control.sandboxes.executor import OUTAGES, Executor, is_short_outage
from fireyard.control.sandboxes.steps.context import StepContext
from fireyard.control.sandboxes.steps.save import upload
from fireyard.control.sandboxes.thinning import steps_to_thin
from fireyard.model import limits
from fireyard.model.errors import Code, FireyardError, NotFoundError, RateLimitError
from fireyard.model.sandboxes import State
from fireyard.model.snapshots import Captured, CaptureRequest
from fireyard.serving.retry import retry
from fireyard.store.fleet import hosts
from fireyard.store.history import step_saves, steps
from fireyard.store.history.steps import StepState, StoredStep
from fireyard.store.lifecycle import sandboxes
from fireyard.store.lifecycle.sandbox_rows import RESIDENT, SandboxRow
from fireyard.store.storage import snapshots

_UPLOAD_RETRY_SECONDS = 10
_PROBLEM_CHARACTERS = 1000
_WHY_NOT_KEPT = {
    "thinned": "was thinned",
    "over_quota": "was not kept, because the storage quota was full",
    "lost": "was lost",
    "deleted": "was deleted",
}


class History:
    """Captures and uploads steps. Its callers have already checked access."""

    def __init__(self, context: StepContext, executor: Executor) -> None:
        self._context = context
        self._database = context.database
        self._background = context.background
        self._executor = executor

    def save_soon(self, sandbox_id: str) -> None:
        """Capture and upload the sandbox's unstored steps in the background."""
        self._background.start(self._capture_pending(sandbox_id))

    def catch_up(self, sandbox_id: str) -> None:
        """Like `save_soon`, for a controller that may ask again while a host is slow."""
        self._background.start_once(("history", sandbox_id), self._capture_pending(sandbox_id))

    async def await_captures(self, sandbox: SandboxRow) -> None:
        """Wait until every step so far is captured or given up. This waits for no upload."""
        if sandbox.history:
            timeout = self._context.settings.worker_outage_seconds
            capture = partial(self._capture_pending, sandbox.id)
            await retry(capture, when=is_short_outage, timeout=timeout)

    async def require_stored(self, sandbox: SandboxRow, number: int, field: str) -> StoredStep:
        """Return a step, after waiting for its upload. `field` is named in the error."""
        while not (stored := await steps.find_stored(self._database, sandbox.id, number)):
            step = await steps.find(self._database, sandbox.id, number)
            if step is None or step.status in _WHY_NOT_KEPT:
                raise await self._not_found(sandbox, number, step, field)
            if step.status == "pending":
                await self.await_captures(sandbox)
            elif step.status == "uploading":
                await asyncio.shield(self._spawn_upload(sandbox, step))
        return stored

    async def _capture_pending(self, sandbox_id: str) -> None:
        last = None
        while unstored := await step_saves.list_unstored(self._database, sandbox_id):
            last = unstored[-1].step if last is None else last  # Later steps have their own task.
            pending = [it for it in unstored if it.status == "pending" and it.step <= last]
            if not pending:
                self._background.start_once(("uploads", sandbox_id), self._upload_all(sandbox_id))
                return
            capture = self._capture(sandbox_id, pending[0], backlog=len(unstored) - len(pending))
            key = ("capture", sandbox_id, pending[0].step)
            await asyncio.shield(self._background.start_once(key, capture))

    async def _capture(self, sandbox_id: str, step: StepState, backlog: int) -> None:
        """Move a pending step on. It stays pending only if the sandbox or the step has changed."""
        if (sandbox := await sandboxes.find(self._database, sandbox_id)) is None:
            return None
        give_up = partial(step_saves.give_up, self._database, sandbox, step)
        if sandbox.state in (State.FAILED, State.DELETED) or sandbox.timeline != step.timeline:
            return await give_up("lost", "The sandbox's VM ended before the step was captured.")
        if sandbox.operation not in (None, "save"):
            with suppress(NotFoundError):
                await self._executor.wait_until_idle(sandbox)
            return None
        if backlog >= limits.WAITING_STEPS:
            return await give_up("lost", f"{backlog} earlier steps were still being uploaded.")
        try:
            await snapshots.require_quota(self._database, sandbox.organisation_id)
        except RateLimitError as error:
            return await give_up("over_quota", error.detail)
        try:
            if sandbox.state in RESIDENT:
                await self._take_snapshot(sandbox, step)
            elif not await self._share_last_save(sandbox, step):
                await give_up("lost", "The sandbox was suspended before its command was logged.")
        except FireyardError as error:
            if error.code in OUTAGES:
                raise
            latest = await sandboxes.find(self._database, sandbox_id)
            if latest and latest.sequence == sandbox.sequence:
                await give_up("lost", error.detail[:_PROBLEM_CHARACTERS])
        return None

    async def _take_snapshot(self, sandbox: SandboxRow, step: StepState) -> None:
        if (snapshot_id := step.snapshot_id) is None:
            async with self._database.transaction() as transaction:
                snapshot_id = await snapshots.add(transaction, sandbox)
                if not await step_saves.assign_snapshot(transaction, sandbox, snapshot_id):
                    return await snapshots.forget(transaction, snapshot_id)
        request = CaptureRequest(
            snapshot_id=snapshot_id,
            stays_paused=False,
            is_durable=True,
            is_automatic=True,
            is_step=True,
        )
        await snapshots.note_captured(
            self._database, await self._context.workers.capture(sandbox, request)
        )
        return await step_saves.note_captured(self._database, sandbox, snapshot_id)

    async def _share_last_save(self, sandbox: SandboxRow, step: StepState) -> bool:
        """Make the snapshot of a suspend that overtook the step serve as the step's snapshot."""
        snapshot_id = str(sandbox.snapshot_id)
        async with self._database.transaction() as transaction:
            if is_shared := await step_saves.assign_snapshot(
                transaction, sandbox, snapshot_id, replaced=step.snapshot_id
            ):
                await step_saves.note_captured(transaction, sandbox, snapshot_id)
        return is_shared

    async def _upload_all(self, sandbox_id: str) -> None:
        """Upload in order, so that each step is stored as a change to the step before."""
        if (sandbox := await sandboxes.find(self._database, sandbox_id)) is None:
            return
        while step := await step_saves.find_next_upload(self._database, sandbox_id):
            await asyncio.shield(self._spawn_upload(sandbox, step))

    def _spawn_upload(self, sandbox: SandboxRow, step: StepState) -> asyncio.Task[None]:
        key = ("upload", step.snapshot_id)
        return self._background.start_once(key, self._upload(sandbox, step))

    async def _upload(self, sandbox: SandboxRow, step: StepState) -> None:
        database, silence = self._database, self._context.settings.host_silence_seconds
        snapshot = await snapshots.find(database, step.snapshot_id)
        host = await hosts.find(database, silence, snapshot.host) if snapshot else None
        if snapshot is None or host is None:
            return await step_saves.give_up(database, sandbox, step, "lost", "Its host is gone.")
        # The sandbox may have left the host that has the snapshot.
        address = {"host": host.name, "host_url": host.url, "host_is_lost": bool(host.lost_at)}
        there, captured = sandbox.model_copy(update=address), Captured(**vars(snapshot))
        try:
            await upload(self._context, there, captured, for_history=True)
        except FireyardError as error:
            problem = error.detail[:_PROBLEM_CHARACTERS]
            await step_saves.postpone(database, snapshot.id, problem, _UPLOAD_RETRY_SECONDS)
            raise
        await step_saves.note_stored(database, snapshot.id)
        stored = await steps.list_stored_numbers(database, sandbox.id)
        if (thinned := steps_to_thin(stored)) and not sandbox.quarantine:
            await steps.thin(database, sandbox.organisation_id, sandbox.id, thinned)
        return None

    async def _not_found(
        self, sandbox: SandboxRow, number: int, step: StepState | None, field: str
    ) -> NotFoundError:
        if not sandbox.history:
            detail = f"Sandbox {sandbox.id} has no history. Create a sandbox with `--history`."
            return NotFoundError(Code.STEP_NOT_FOUND, detail, field)
        near = await steps.find_neighbours(self._database, sandbox.id, number)
        match [it for it in (near.earlier, near.later) if it is not None]:
            case [earlier, later]:
                advice = f"The nearest steps that can be restored are {earlier} and {later}."
            case [only]:
                advice = f"The nearest step that can be restored is {only}."
            case _:
                advice = "No step can be restored."
        why = _WHY_NOT_KEPT[step.status] if step else "does not exist"
        detail = f"Step {number} of sandbox {sandbox.id} {why}. {advice}"
        return NotFoundError(Code.STEP_NOT_FOUND, detail, field)
