"""Jobs that may outlast one call from control. Control repeats its request until a job ends."""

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
from fireyard.worker.building.workspace import Workspace
from fireyard.worker.settings import WorkerSettings

Result = TypeVar("Result")

_CONCURRENT_JOBS = 4
_CONCURRENT_JOBS_PER_TENANT = 2  # A tenant's registry decides how long a job takes.
_POLL_SECONDS = 10
_ABANDONED_SECONDS = 30


class JobRunner:
    """Runs image jobs and diffs in a fair queue, each in its own workspace."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._folder = settings.worker_dir / "jobs"
        self._cgroup = Cgroup(settings.cgroup_parent).child("fireyard-jobs")
        self._reserve_bytes = 2 * settings.disk_reserve_mib * limits.MIB
        self._queue = FairQueue(
            _CONCURRENT_JOBS,
            slots_per_tenant=_CONCURRENT_JOBS_PER_TENANT,
            waiting_per_tenant=4 * limits.RUNNING_BUILDS,
            when_full=lambda: UnavailableError(
                Code.HOST_BUSY,
                "The host has too many jobs waiting for this organisation. Retry later.",
            ),
        )
        self._running: dict[str, asyncio.Task[Any]] = {}
        self._cancel_timers: dict[str, asyncio.TimerHandle] = {}
        _clean_up(self._cgroup, self._folder)

    async def poll(
        self, job_id: str, tenant: str, work: Callable[[Workspace], Awaitable[Result]]
    ) -> JobStatus[Result]:
        """Start the job unless it is running, and wait briefly for its result.

        A job is cancelled, and its result forgotten, 30 seconds after the last call for it. A
        failure is forgotten as soon as it has been reported, so that a retry runs the job again.
        """
        if job_id in self._running:
            self._cancel_timers[job_id].cancel()
        else:
            self._running[job_id] = asyncio.create_task(self._run(job_id, tenant, work))
        job, loop = self._running[job_id], asyncio.get_running_loop()
        self._cancel_timers[job_id] = loop.call_later(_ABANDONED_SECONDS, self._cancel, job_id)
        await asyncio.wait([job], timeout=_POLL_SECONDS)
        if job.done() and job.exception() and self._running.get(job_id) is job:
            self._cancel_timers[job_id].cancel()
            self._cancel(job_id)
        return JobStatus(result=job.result() if job.done() else None)

    def _cancel(self, job_id: str) -> None:
        del self._cancel_timers[job_id]
        self._running.pop(job_id).cancel()

    async def _run(
        self, job_id: str, tenant: str, work: Callable[[Workspace], Awaitable[Result]]
    ) -> Result:
        workspace = Workspace(
            self._folder / job_id, self._cgroup.child(job_id), self._reserve_bytes
        )
        async with self._queue.slot(tenant):
            try:
                workspace.folder.mkdir(mode=0o700, parents=True)
                return await work(workspace)
            except (HostError, OSError) as error:
                raise UnavailableError(Code.STORAGE_FAILED, str(error)) from error
            finally:
                await in_thread(lambda: _clean_up(workspace.cgroup, workspace.folder))


def _clean_up(cgroup: Cgroup, folder: Path) -> None:
    cgroup.destroy()
    run("rm", "-rf", folder)  # An image may be nested deeper than Python can follow.
