"""Work that may outlast a call from control, which repeats its order until there is a result."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from fireyard.model import limits
from fireyard.model.errors import Code, UnavailableError
from fireyard.model.images import JobStatus
from fireyard.serving.fair_queue import FairQueue
from fireyard.system.cgroups import Cgroup
from fireyard.system.programs import HostError, run
from fireyard.system.threads import in_thread
from fireyard.worker.building.workshop import Workshop
from fireyard.worker.settings import WorkerSettings

Result = TypeVar("Result")

_AT_ONCE = 4
_AT_ONCE_PER_TENANT = 2  # A tenant's registry decides how long a job takes.
_ANSWER_SECONDS = 10
_ABANDONED_SECONDS = 30


class Jobs:
    def __init__(self, settings: WorkerSettings) -> None:
        self._folder = settings.worker_dir / "jobs"
        self._cgroup = Cgroup(settings.cgroup_parent).child("fireyard-jobs")
        self._reserve_bytes = 2 * settings.disk_reserve_mib * limits.MIB
        self._turns = FairQueue(
            _AT_ONCE,
            slots_per_tenant=_AT_ONCE_PER_TENANT,
            waiting_per_tenant=4 * limits.RUNNING_BUILDS,
            when_full=lambda: UnavailableError(
                Code.NO_CAPACITY,
                "The host has too many image jobs waiting for this organisation. Retry later.",
            ),
        )
        self._running: dict[str, asyncio.Task[Any]] = {}
        self._endings: dict[str, asyncio.TimerHandle] = {}
        _clear_away(self._cgroup, self._folder)

    async def ask(
        self, job_id: str, tenant: str, work: Callable[[Workshop], Awaitable[Result]]
    ) -> JobStatus[Result]:
        """A job that nobody asks about any longer is ended."""
        if job_id in self._running:
            self._endings[job_id].cancel()
        else:
            self._running[job_id] = asyncio.create_task(self._run(job_id, tenant, work))
        job, loop = self._running[job_id], asyncio.get_running_loop()
        self._endings[job_id] = loop.call_later(_ABANDONED_SECONDS, self._end, job_id)
        await asyncio.wait([job], timeout=_ANSWER_SECONDS)
        return JobStatus(result=job.result() if job.done() else None)

    def _end(self, job_id: str) -> None:
        del self._endings[job_id]
        self._running.pop(job_id).cancel()

    async def _run(
        self, job_id: str, tenant: str, work: Callable[[Workshop], Awaitable[Result]]
    ) -> Result:
        workshop = Workshop(self._folder / job_id, self._cgroup.child(job_id), self._reserve_bytes)
        async with self._turns.slot(tenant):
            try:
                workshop.folder.mkdir(mode=0o700, parents=True)
                return await work(workshop)
            except (HostError, OSError) as error:
                raise UnavailableError(Code.STORAGE_FAILED, str(error)) from error
            finally:
                await in_thread(lambda: _clear_away(workshop.cgroup, workshop.folder))


def _clear_away(cgroup: Cgroup, folder: Path) -> None:
    cgroup.destroy()
    run("rm", "-rf", folder)  # An image may be nested deeper than Python can follow.
