"""The routes through which control runs image jobs."""

from functools import partial

from fastapi import APIRouter

from fireyard.model.images import (
    Digest,
    ImportedImage,
    JobStatus,
    PackedDisk,
    PackSnapshot,
    PullImage,
)
from fireyard.objects import open_object_store
from fireyard.system.threads import in_thread
from fireyard.worker.api import Id
from fireyard.worker.building.images import ImageImporter
from fireyard.worker.building.jobs import JobRunner
from fireyard.worker.building.workspace import Workspace
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.snapshots import LocalSnapshots
from fireyard.worker.storage.templates import publish_disk
from fireyard.worker.vmm.vm import ROOT_DISK_FILE


def building_routes(settings: WorkerSettings, snapshots: LocalSnapshots) -> APIRouter:
    """Return the job routes. Control repeats each PUT until the job has a result."""
    router = APIRouter(prefix="/v1/jobs/{job_id}")
    objects = open_object_store(settings.object_store)
    jobs, images = JobRunner(settings), ImageImporter(settings, objects)

    @router.put("/resolve-image")
    async def resolve_image(job_id: Id, request: PullImage, tenant: str = "") -> JobStatus[Digest]:
        return await jobs.poll(job_id, tenant, partial(images.resolve, request))

    @router.put("/import-image")
    async def import_image(
        job_id: Id, request: PullImage, tenant: str = ""
    ) -> JobStatus[ImportedImage]:
        return await jobs.poll(job_id, tenant, partial(images.make_disk, request))

    @router.put("/pack-snapshot")
    async def pack_snapshot(
        job_id: Id, request: PackSnapshot, tenant: str = ""
    ) -> JobStatus[PackedDisk]:
        async def pack(workspace: Workspace) -> PackedDisk:
            async with snapshots.fetched(
                request.source, request.release, tenant or None
            ) as snapshot:
                ends = (snapshot / ROOT_DISK_FILE, workspace.folder)
                return await in_thread(lambda: publish_disk(*ends, objects, settings.worker_dir))

        return await jobs.poll(job_id, tenant, pack)

    return router
