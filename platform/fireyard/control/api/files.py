import re
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from fireyard.control import files
from fireyard.control.api.dependencies import AStream, IdempotencyKey, TheGuest
from fireyard.control.api.events import DOCUMENTED_EVENTS, event, event_response
from fireyard.control.api.queries import RAW_BODY, Limit, QueryString
from fireyard.model import limits
from fireyard.model.errors import Code, RangeError
from fireyard.model.fields import GuestPath, Page, Reply, UserName
from fireyard.model.files import FileEntry, MakeDirectory, MakeSymlink, MoveFile, OctalMode
from fireyard.serving.problems import problem_response

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}/files", tags=["files"])

_ONE_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")
_BYTES = {"content": RAW_BODY["requestBody"]["content"]}


class PathQuery(QueryString):
    path: GuestPath = Field(description="Absolute, or relative to where commands start.")
    user: UserName | None = None


class WriteQuery(PathQuery):
    mode: OctalMode | None = None


class TreeQuery(PathQuery):
    recursive: bool = False


class ListQuery(PathQuery):
    cursor: Annotated[int, Field(ge=0, lt=2**63)] = 0
    limit: Limit = limits.PAGE_ITEMS


@router.put("", openapi_extra=RAW_BODY)
async def write_file(
    http: Request, stream: AStream, query: Annotated[WriteQuery, Query()]
) -> FileEntry:
    """Replaces the file in one step once the whole body has arrived, making parents as needed."""
    size = int(http.headers.get("content-length", 0))
    return await files.upload(stream, query.path, query.user, query.mode, size, http.stream())


@router.get("", response_class=Response, responses={200: _BYTES, 206: _BYTES})
async def read_file(
    stream: AStream,
    query: Annotated[PathQuery, Query()],
    wanted: Annotated[str, Header(alias="Range")] = "",
) -> Response:
    return download_response(await files.open_download(stream, query.path, query.user), wanted)


@router.delete("", status_code=204)
async def remove_file(
    guest: TheGuest, query: Annotated[TreeQuery, Query()], idempotency_key: IdempotencyKey = None
) -> None:
    await files.remove(guest, query.path, query.user, query.recursive, idempotency_key)


@router.get("/stat")
async def stat_file(guest: TheGuest, query: Annotated[PathQuery, Query()]) -> FileEntry:
    """Describes a symbolic link itself, not its target."""
    return await files.describe(guest, query.path, query.user)


@router.get("/list")
async def list_directory(guest: TheGuest, query: Annotated[ListQuery, Query()]) -> Page[FileEntry]:
    """Each page is sorted by name. Pages follow the directory's own order."""
    return await files.list_directory(guest, query.path, query.user, query.cursor, query.limit)


@router.post("/move")
async def move_file(
    guest: TheGuest, request: MoveFile, idempotency_key: IdempotencyKey = None
) -> FileEntry:
    return await files.move(guest, request, idempotency_key)


@router.post("/mkdir")
async def make_directory(guest: TheGuest, request: MakeDirectory) -> FileEntry:
    """Like `mkdir -p`."""
    return await files.make_directory(guest, request)


@router.post("/symlink")
async def make_symlink(guest: TheGuest, request: MakeSymlink) -> FileEntry:
    return await files.make_symlink(guest, request)


@router.get("/watch", response_class=Response, responses={200: DOCUMENTED_EVENTS})
async def watch_directory(stream: AStream, query: Annotated[TreeQuery, Query()]) -> Response:
    """Sends `start` once the watch is in place, and then a `change` for each change."""
    changes = await files.watch(stream, query.path, query.user, query.recursive)

    async def events() -> AsyncIterator[bytes]:
        yield event("start", Reply())
        async for change in changes:
            yield event("change", change)

    return event_response(stream, events())


def download_response(download: files.Download, wanted: str) -> Response:
    """`wanted` is the request's Range header."""
    size = download.entry.size
    # A guest's file must never be run as a page of this origin.
    headers = {"Accept-Ranges": "bytes", "X-Content-Type-Options": "nosniff"}
    part = parse_range(wanted, size)
    start, end = part or (0, size)
    if part and start >= end:
        detail = f"Range: the file has {size} bytes."
        refusal = problem_response(RangeError(Code.RANGE_NOT_SATISFIABLE, detail, "Range"))
        refusal.headers["Content-Range"] = f"bytes */{size}"
        return refusal
    if part:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    headers["Content-Length"] = str(end - start)
    return StreamingResponse(
        download.read(start, end), 206 if part else 200, headers, "application/octet-stream"
    )


def parse_range(header: str, size: int) -> tuple[int, int] | None:
    """The half-open range asked for. HTTP lets a server ignore all but one well-formed range."""
    match = _ONE_RANGE.fullmatch(header.strip().lower())
    first, last = match.groups() if match else ("", "")
    if not first:
        return (max(0, size - int(last)), size) if last else None
    if not last:
        return int(first), size
    return (int(first), min(size, int(last) + 1)) if int(last) >= int(first) else None
