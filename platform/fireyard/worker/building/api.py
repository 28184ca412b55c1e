"""The routes by which control has disks made."""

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
from fireyard.worker.building.images import Images
from fireyard.worker.building.jobs import Jobs
from fireyard.worker.building.workshop import Workshop
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.snapshots import Snapshots
from fireyard.worker.templates import publish_disk
from fireyard.worker.vmm.vm import ROOT_DISK_FILE


def building_routes(settings: WorkerSettings, snapshots: Snapshots) -> APIRouter:
    router = APIRouter(prefix="/v1/jobs/{job_id}")
    objects = open_object_store(settings.object_store)
    jobs, images = Jobs(settings), Images(settings, objects)

    @router.put("/resolve-image")
    async def resolve_image(job_id: Id, order: PullImage, tenant: str = "") -> JobStatus[Digest]:
        return await jobs.ask(job_id, tenant, partial(images.resolve, order))

    @router.put("/import-image")
    async def import_image(
        job_id: Id, order: PullImage, tenant: str = ""
    ) -> JobStatus[ImportedImage]:
        return await jobs.ask(job_id, tenant, partial(images.make_disk, order))

    @router.put("/pack-snapshot")
    async def pack_snapshot(
        job_id: Id, order: PackSnapshot, tenant: str = ""
    ) -> JobStatus[PackedDisk]:
        async def pack(workshop: Workshop) -> PackedDisk:
            async with snapshots.fetched(order.source, order.release, tenant or None) as snapshot:
                ends = (snapshot / ROOT_DISK_FILE, workshop.folder)
                return await in_thread(lambda: publish_disk(*ends, objects, settings.worker_dir))

        return await jobs.ask(job_id, tenant, pack)

    return router
