"""The work that runs on a host and outside any sandbox, such as pulling an image."""

import secrets
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from pydantic import BaseModel

from fireyard.control.scheduling.scheduler import NoHostError, Scheduler, try_hosts
from fireyard.control.workers.client import Workers, objects_of
from fireyard.model.errors import Code, UnavailableError
from fireyard.model.fields import Page
from fireyard.model.history import CompareSnapshots, FileChange
from fireyard.model.ids import derived_id, new_id
from fireyard.model.images import Digest, ImportedImage, PackSnapshot, PullImage, StoredDisk
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import TemplateVersion
from fireyard.store.database import Database
from fireyard.store.fleet import cached_disks, unmet_demand
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.storage import grants, snapshots, stored_objects
from fireyard.store.tenancy.keys import Caller

Result = TypeVar("Result", bound=BaseModel)

# A job reserves no memory. Any demand at all makes an empty fleet launch a host.
_JOB_DEMAND = MachineSize(vcpus=1, memory_mib=512, disk_mib=4096)
_JOB_KEY = "(image job)"


@dataclass(frozen=True)
class HostJobs:
    """Runs a job on whichever host accepts it. Each method raises `no_capacity` if none does."""

    database: Database
    scheduler: Scheduler
    workers: Workers

    async def resolve_image(self, caller: Caller, pull: PullImage) -> Digest:
        """Ask an image's registry for its current digest, and its layers."""
        tenant = caller.organisation_id
        return await self._on_any_host(
            caller, lambda host: self.workers.run_job(host, "resolve-image", pull, Digest, tenant)
        )

    async def import_image(self, caller: Caller, pull: PullImage) -> ImportedImage:
        """Turn an image into a stored disk."""
        inputs = list(filter(None, [pull.upload_id, pull.relative_id]))
        run_on = partial(self._make_disk, caller, "import-image", pull, ImportedImage, inputs)
        with_relative = await cached_disks.list_hosts(self.database, pull.relative_id)
        return await self._on_any_host(caller, run_on, with_relative)

    async def pack_snapshot(
        self, caller: Caller, snapshot_id: str | None, parent: TemplateVersion
    ) -> StoredDisk:
        """Store a snapshot's disk, as a change to the template disk that its sandbox began on."""
        source = await snapshots.find(self.database, snapshot_id)
        assert source is not None, "the cache keeps a snapshot while its project is building"
        request, inputs = PackSnapshot(source=source, release=parent), objects_of(parent, source)
        run_on = partial(self._make_disk, caller, "pack-snapshot", request, StoredDisk, inputs)
        return await self._on_any_host(caller, run_on, {source.host})

    async def compare_snapshots(
        self, caller: Caller, request: CompareSnapshots, with_copy: str
    ) -> Page[FileChange]:
        """Return a page of a diff. Every page comes from one host, which keeps the whole result."""
        job_id = derived_id(request.model_dump_json(exclude={"offset", "limit"}))
        pair = (request.before, request.after)
        inputs = sorted({it for snapshot in pair for it in objects_of(request.release, snapshot)})

        async def run_on(host: HostRow) -> Page[FileChange]:
            await grants.give(self.database, host.name, inputs)
            return await self.workers.run_job(
                host, "compare-snapshots", request, Page[FileChange], caller.organisation_id, job_id
            )

        return await self._on_any_host(caller, run_on, {with_copy}, job_id)

    async def _make_disk(
        self,
        caller: Caller,
        name: str,
        request: BaseModel,
        result_type: type[Result],
        inputs: list[str],
        host: HostRow,
    ) -> Result:
        """Run a job that stores a disk under the job's id. No two runs make the same bytes."""
        tenant, disk_id = caller.organisation_id, secrets.token_hex(32)
        await stored_objects.add(self.database, "disk", tenant, [disk_id])
        await grants.give(self.database, host.name, inputs)
        await grants.give(self.database, host.name, [disk_id], may_write=True)
        result = await self.workers.run_job(host, name, request, result_type, tenant, disk_id)
        # The first sandbox usually follows sooner than the host's next heartbeat.
        await cached_disks.change(self.database, host.name, added=[disk_id], removed=[])
        return result

    async def _on_any_host(
        self,
        caller: Caller,
        run_on: Callable[[HostRow], Awaitable[Result]],
        preferred: Collection[str] = (),
        job_id: str | None = None,
    ) -> Result:
        """Try the preferred hosts, and then the others in an order that only `job_id` decides."""
        seed = job_id or new_id()
        hosts = [host for host in await self.scheduler.list_hosts() if host.takes_sandboxes]
        hosts.sort(key=lambda host: (host.name not in preferred, derived_id(seed, host.name)))
        try:
            return await try_hosts(hosts, run_on, also_skip=[Code.HOST_UNREACHABLE])
        except NoHostError as failure:
            if not hosts:
                await unmet_demand.record(self.database, caller.project_id, _JOB_KEY, _JOB_DEMAND)
            detail = failure.errors[-1].detail if failure.errors else "No host is ready."
            raise UnavailableError(Code.NO_CAPACITY, detail) from None
