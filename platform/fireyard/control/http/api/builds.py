"""Routes for template builds, their uploads and the build cache."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from pydantic import Field

from fireyard.control.builds.pruning import prune_cache
from fireyard.control.http.shared.dependencies import (
    AUDITED_WITHOUT_BODY,
    IdempotencyKey,
    TheCaller,
    TheServices,
)
from fireyard.control.http.shared.queries import (
    LAST_NUMBER,
    RAW_BODY,
    NewestFirstQuery,
    NumberedQuery,
    cursor_after,
    page,
)
from fireyard.model.builds import BuildInfo, BuildTemplate, LogEntry, UploadInfo
from fireyard.model.errors import Code, NotFoundError
from fireyard.model.fields import Name, Page, Sha256
from fireyard.store.images import builds
from fireyard.store.images.builds import BuildRow

router = APIRouter(prefix="/v1", tags=["builds"], dependencies=[AUDITED_WITHOUT_BODY])

_POLL_SECONDS = 0.2


class BuildQuery(NewestFirstQuery):
    """The filters for listing builds."""

    template: Name | None = None


class LogQuery(NumberedQuery):
    """The position in a build's log, and whether to wait for new entries."""

    cursor: Annotated[int, Field(ge=0, le=LAST_NUMBER)] | None = None
    wait: bool = Field(False, description="Wait a few seconds for an entry, if there is none yet.")


async def find_build(services: TheServices, caller: TheCaller, build_id: Name) -> BuildRow:
    """Return the build, or raise if the caller may not see it."""
    build = await builds.find(services.database, build_id)
    if build is None or not caller.may_see(build.organisation_id, build.project_id):
        raise NotFoundError(Code.NOT_FOUND, f"There is no build {build_id!r}.")
    return build


TheBuild = Annotated[BuildRow, Depends(find_build)]


@router.put("/uploads/{sha256}", openapi_extra=RAW_BODY)
async def put_upload(
    http: Request, services: TheServices, caller: TheCaller, sha256: Sha256
) -> UploadInfo:
    """Upload a build context or an image archive, named by the SHA-256 of its bytes."""
    size = int(http.headers.get("content-length", 0))
    return await services.uploads.put(caller, sha256, size, http.stream())


@router.get("/uploads/{sha256}")
async def show_upload(services: TheServices, caller: TheCaller, sha256: Sha256) -> UploadInfo:
    """Get an upload. Use this route to avoid sending the same bytes twice."""
    return await services.uploads.find(caller.project_id, sha256)


@router.post("/builds", status_code=202)
async def start_build(
    services: TheServices,
    caller: TheCaller,
    request: BuildTemplate,
    idempotency_key: IdempotencyKey = None,
) -> BuildInfo:
    """Start a template build.

    The template's name moves to the new version only after a test sandbox has started from that
    version.
    """
    return await services.build_submitter.submit(caller, request, idempotency_key)


@router.get("/builds")
async def list_builds(
    services: TheServices, caller: TheCaller, query: Annotated[BuildQuery, Query()]
) -> Page[BuildInfo]:
    """List the project's builds, newest first."""
    found = await builds.list_visible(
        services.database, caller, query.template, query.before, query.limit + 1
    )
    return page(found, query.limit, lambda last: cursor_after(last.created_at, last.id))


@router.get("/builds/{build_id}")
async def show_build(build: TheBuild) -> BuildInfo:
    """Get a build and its status."""
    return build


@router.get("/builds/{build_id}/log")
async def read_build_log(
    services: TheServices, build: TheBuild, query: Annotated[LogQuery, Query()]
) -> Page[LogEntry]:
    """Read a build's log.

    With `wait`, the response has a `next_cursor` until the build has ended and the whole log has
    been read.
    """
    database, after = services.database, query.cursor or 0
    deadline = asyncio.get_running_loop().time() + services.settings.stream_heartbeat_seconds
    while True:
        found = await builds.read_log(database, build.id, after, query.limit + 1)
        if not query.wait or build.finished_at:
            return page(found, query.limit, lambda last: str(last.number))
        if found or asyncio.get_running_loop().time() > deadline:
            entries = found[: query.limit]
            return Page(items=entries, next_cursor=str(entries[-1].number if entries else after))
        await asyncio.sleep(_POLL_SECONDS)
        build = await builds.find(database, build.id) or build


@router.post("/builds/{build_id}/cancel")
async def cancel_build(services: TheServices, caller: TheCaller, build: TheBuild) -> BuildInfo:
    """Cancel a build. A build that has already ended is not changed."""
    await services.build_runner.cancel(build)
    return await find_build(services, caller, build.id)


@router.delete("/build-cache", status_code=204)
async def prune_build_cache(services: TheServices, caller: TheCaller) -> None:
    """Delete the project's cached steps, images and uploads. Templates are not affected."""
    await prune_cache(services.database, caller)
