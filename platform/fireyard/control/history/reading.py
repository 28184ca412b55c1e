"""Reading a sandbox's steps, and the differences between two steps."""

import asyncio
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass

from fireyard.control.history.command_log import CommandLog
from fireyard.control.images.jobs import HostJobs
from fireyard.control.sandboxes.checks import require_not_quarantined
from fireyard.control.sandboxes.history import History
from fireyard.control.sandboxes.rewind import find_snapshot
from fireyard.control.workers.client import Workers
from fireyard.model import limits
from fireyard.model.errors import Code, FireyardError, ForbiddenError
from fireyard.model.fields import Page
from fireyard.model.history import CompareSnapshots, FileChange, Step
from fireyard.store.database import Database
from fireyard.store.egress import decisions
from fireyard.store.history import steps
from fireyard.store.history.steps import ListedStep
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller

_HOST_SECONDS = 5


def require_own_project(caller: Caller, sandbox: SandboxRow) -> None:
    """Raise unless the key belongs to the sandbox's project. An admin key is no exception."""
    if caller.project_id != sandbox.project_id:
        detail = (
            f"Only a key of project {sandbox.project} may read the commands and the history of "
            f"sandbox {sandbox.id}."
        )
        raise ForbiddenError(Code.FORBIDDEN, detail)


@dataclass(frozen=True)
class DiffRequest:
    """One page of the differences between two steps. With no `last`, the current step is used."""

    first: int
    last: int | None
    path: str
    with_patches: bool
    offset: int
    limit: int


@dataclass(frozen=True)
class HistoryReader:
    """Its callers have already checked access."""

    database: Database
    workers: Workers
    jobs: HostJobs
    history: History
    log: CommandLog

    async def bring_up_to_date(self, sandbox: SandboxRow) -> None:
        """Collect the latest ends, captures and egress decisions, if the host answers promptly."""
        await self.log.try_refresh(sandbox)
        if sandbox.history and not sandbox.host_is_lost:
            with suppress(FireyardError, TimeoutError):
                async with asyncio.timeout(_HOST_SECONDS):
                    await self.history.await_captures(sandbox)
                    await self.workers.deliver_decisions(sandbox)

    async def with_egress(self, sandbox: SandboxRow, listed: list[ListedStep]) -> list[Step]:
        """Add to each step the egress decisions of its period."""
        if not listed:
            return []
        until = max(step.until for step in listed)
        found = await decisions.list_between(self.database, sandbox.id, listed[0].since, until)
        times, completed, start = [decision.at for decision in found], [], 0
        for step in listed:
            end = max(start, bisect_right(times, step.until))
            shown = found[start:end][: limits.STEP_DECISIONS]
            egress = {"egress": shown, "omitted_egress": end - start - len(shown)}
            completed.append(Step(**vars(step) | egress))
            start = end
        return completed

    async def diff(
        self, caller: Caller, sandbox: SandboxRow, request: DiffRequest
    ) -> Page[FileChange]:
        """Compare two steps on a host, in a disposable VM."""
        require_not_quarantined(sandbox)
        last = request.last
        if last is None:
            last = await steps.find_current(self.database, sandbox.id)
        before = await self.history.require_stored(sandbox, request.first, "from")
        after = await self.history.require_stored(sandbox, last, "to")
        if before.snapshot_id == after.snapshot_id:
            return Page(items=[])
        later = await find_snapshot(self.database, sandbox, after.snapshot_id)
        comparison = CompareSnapshots(
            before=await find_snapshot(self.database, sandbox, before.snapshot_id),
            after=later,
            release=sandbox.release,
            volume_paths=[volume.path for volume in after.settings.volumes],
            path=request.path,
            with_patches=request.with_patches,
            offset=request.offset,
            limit=request.limit,
        )
        return await self.jobs.compare_snapshots(caller, comparison, later.host)
