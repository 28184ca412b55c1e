"""The route through which control compares two snapshots."""

from itertools import accumulate

from fastapi import APIRouter
from pydantic import ValidationError

from fireyard.model import limits
from fireyard.model.fields import Page
from fireyard.model.guest_protocol.call import invalid_reply
from fireyard.model.history import CompareSnapshots, FileChange
from fireyard.model.images import JobStatus
from fireyard.worker.api import Id
from fireyard.worker.building.jobs import JobRunner
from fireyard.worker.history.diffs import Differ


def diff_routes(jobs: JobRunner, differ: Differ) -> APIRouter:
    """Return the job's route. Every page of a diff has the same job id, and so needs one VM."""
    router = APIRouter()

    @router.put("/v2/jobs/{job_id}/compare-snapshots")
    async def compare_snapshots(
        job_id: Id, request: CompareSnapshots, tenant: str
    ) -> JobStatus[Page[FileChange]]:
        status = await jobs.poll(job_id, tenant, lambda _: differ.compare(request, tenant))
        lines = status.result
        return JobStatus(result=None if lines is None else _page_of(lines, request))

    return router


def _page_of(lines: list[bytes], request: CompareSnapshots) -> Page[FileChange]:
    chosen = lines[request.offset : request.offset + request.limit]
    fitting = sum(total <= limits.PAGE_BYTES for total in accumulate(map(len, chosen)))
    try:
        items = [FileChange.model_validate_json(line) for line in chosen[: max(1, fitting)]]
    except ValidationError as error:
        raise invalid_reply() from error
    following = request.offset + len(items)
    return Page(items=items, next_cursor=str(following) if following < len(lines) else None)
