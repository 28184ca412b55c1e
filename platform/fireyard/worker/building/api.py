"""The routes through which control runs image jobs."""

from functools import partial

from fastapi import APIRouter

from fireyard.model.images import (
    Digest,
    ImportedImage,
    JobStatus,
    PackSnapshot,
    PullImage,
    StoredDisk,
)
from fireyard.worker.api import Id
from fireyard.worker.building.images import ImageImporter
from fireyard.worker.building.jobs import JobRunner
from fireyard.worker.building.workspace import Workspace
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.transfers import Requester
from fireyard.worker.storage.wiring import HostStorage
from fireyard.worker.vmm.vm import ROOT_DISK_FILE


def building_routes(jobs: JobRunner, settings: WorkerSettings, storage: HostStorage) -> APIRouter:
    """Return the job routes. Control repeats each PUT until the job has a result.

    A job that makes a template's disk stores the disk under the job's id.
    """
    router = APIRouter(prefix="/v2/jobs/{job_id}")
    images = ImageImporter(settings, storage.transfers, storage.templates)

    @router.put("/resolve-image")
    async def resolve_image(job_id: Id, request: PullImage, tenant: str) -> JobStatus[Digest]:
        return await jobs.poll(job_id, tenant, partial(images.resolve, request))

    @router.put("/import-image")
    async def import_image(job_id: Id, request: PullImage, tenant: str) -> JobStatus[ImportedImage]:
        return await jobs.poll(
            job_id, tenant, partial(images.make_disk, request, job_id, Requester(tenant))
        )

    @router.put("/pack-snapshot")
    async def pack_snapshot(
        job_id: Id, request: PackSnapshot, tenant: str
    ) -> JobStatus[StoredDisk]:
        async def pack(_: Workspace) -> StoredDisk:
            parent = request.release
            async with storage.snapshots.fetched(request.source, parent, tenant) as snapshot:
                disk = snapshot / ROOT_DISK_FILE
                await storage.templates.publish(disk, job_id, parent.disk_sha256, Requester(tenant))
            return StoredDisk(id=job_id)

        return await jobs.poll(job_id, tenant, pack)

    return router
