"""The parts of a build that run on a host and outside any sandbox, such as pulling an image."""

import random
from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel

from fireyard.control.builds.attempt import BuildAttempt
from fireyard.control.scheduling.scheduler import NoHostError, Scheduler, try_hosts
from fireyard.control.workers.client import Workers
from fireyard.model.errors import Code, UnavailableError
from fireyard.store.fleet.hosts import HostRow

Result = TypeVar("Result", bound=BaseModel)


@dataclass(frozen=True)
class HostJobs:
    """Runs a build's jobs on whichever host accepts them."""

    scheduler: Scheduler
    workers: Workers

    async def run(
        self,
        attempt: BuildAttempt,
        name: str,
        request: BaseModel,
        result_type: type[Result],
        preferred_host: str | None = None,
    ) -> Result:
        """Run the job called `name` and return its result, waiting for a host if necessary."""

        async def run_on(host: HostRow) -> Result:
            tenant = attempt.build.organisation_id
            return await self.workers.run_job(host, name, request, result_type, tenant)

        async def run_on_any_host() -> Result:
            hosts = [host for host in await self.scheduler.list_hosts() if host.takes_sandboxes]
            hosts.sort(key=lambda host: (host.name != preferred_host, random.random()))
            try:
                return await try_hosts(hosts, run_on, also_skip=[Code.HOST_UNREACHABLE])
            except NoHostError as failure:
                detail = failure.errors[-1].detail if failure.errors else "No host is ready."
                raise UnavailableError(Code.NO_CAPACITY, detail) from None

        return await attempt.wait_for_host(run_on_any_host)
