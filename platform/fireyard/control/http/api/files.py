"""Routes for a sandbox's files."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated
from urllib.parse import parse_qs

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import Field

from fireyard.control.guest import archives, files
from fireyard.control.http.api.server_sent_events import DOCUMENTED_EVENTS, event, event_response
from fireyard.control.http.shared.dependencies import AStream, IdempotencyKey, TheGuest, TheServices
from fireyard.control.http.shared.downloads import (
    NO_SNIFFING,
    GuestBytesResponse,
    download_response,
)
from fireyard.control.http.shared.queries import RAW_BODY, Limit, QueryString
from fireyard.model import limits
from fireyard.model.fields import GuestPath, Model, Page, UserName
from fireyard.model.files import (
    FileEntry,
    MakeDirectory,
    MakeSymlink,
    MoveFile,
    OctalMode,
    Unpacked,
)

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}/files", tags=["files"])

_BYTES = {"content": RAW_BODY["requestBody"]["content"]}


class PathQuery(QueryString):
    """A path in the guest, and the user who accesses it."""

    path: GuestPath = Field(description="Absolute, or relative to the default working directory.")
    user: UserName | None = None


class WriteQuery(PathQuery):
    """The path and mode of a file to write."""

    mode: OctalMode | None = None


class TreeQuery(PathQuery):
    """A path, and whether to include everything under it."""

    recursive: bool = False


class ArchiveQuery(PathQuery):
    """A tree to download, and what to leave out."""

    exclude: list[Annotated[GuestPath, Field(max_length=limits.EXCLUDE_CHARACTERS)]] = Field(
        [],
        max_length=limits.EXCLUDE_PATTERNS,
        description="Patterns for names at any depth, such as `*.pyc`, or for paths below `path`.",
    )


class ListQuery(PathQuery):
    """A directory, and the page to list."""

    cursor: Annotated[int, Field(ge=0, lt=2**63)] = 0
    limit: Limit = limits.PAGE_ITEMS


@router.put("", openapi_extra=RAW_BODY)
async def write_file(
    http: Request, stream: AStream, query: Annotated[WriteQuery, Query()]
) -> FileEntry:
    """Write the request body to a file, and create any missing parent directories.

    Once the whole body has arrived, the effect is that of `cat > path` run by the user.
    """
    size = int(http.headers.get("content-length", 0))
    return await files.upload(stream, query.path, query.user, query.mode, size, http.stream())


@router.get("", response_class=Response, responses={200: _BYTES, 206: _BYTES})
async def read_file(
    stream: AStream,
    query: Annotated[PathQuery, Query()],
    range_header: Annotated[str, Header(alias="Range")] = "",
) -> Response:
    """Download a file. Send a `Range` header to download part of the file."""
    return download_response(
        await files.open_download(stream, query.path, query.user), range_header
    )


@router.delete("", status_code=204)
async def remove_file(
    guest: TheGuest, query: Annotated[TreeQuery, Query()], idempotency_key: IdempotencyKey = None
) -> None:
    """Remove a file or directory. A directory that is not empty needs `recursive`."""
    await files.remove(guest, query.path, query.user, query.recursive, idempotency_key)


@router.put("/archive", openapi_extra=RAW_BODY)
async def write_archive(
    http: Request, services: TheServices, stream: AStream, query: Annotated[PathQuery, Query()]
) -> Unpacked:
    """Unpack an uncompressed tar archive into the directory `path`, creating it if necessary."""
    folder = _exact_path(http)
    return await archives.upload(stream, services.background, folder, query.user, http.stream())


@router.get("/archive", response_class=Response, responses={200: _BYTES})
async def read_archive(
    http: Request, services: TheServices, stream: AStream, query: Annotated[ArchiveQuery, Query()]
) -> Response:
    """Download a file or directory as a tar archive. A failure leaves the response unfinished."""
    parts = archives.download(
        stream, services.background, _exact_path(http), query.user, query.exclude
    )
    first = await anext(parts, b"")  # An error at the start gets its own status.

    async def whole() -> AsyncIterator[bytes]:
        async with aclosing(parts):
            yield first
            async for part in parts:
                yield part

    return GuestBytesResponse(whole(), 200, NO_SNIFFING)


@router.get("/stat")
async def stat_file(guest: TheGuest, query: Annotated[PathQuery, Query()]) -> FileEntry:
    """Get a file's metadata. A symbolic link is not followed."""
    return await files.describe(guest, query.path, query.user)


@router.get("/list")
async def list_directory(guest: TheGuest, query: Annotated[ListQuery, Query()]) -> Page[FileEntry]:
    """List a directory. Each page is sorted by name, but pages follow the directory's order."""
    return await files.list_directory(guest, query.path, query.user, query.cursor, query.limit)


@router.post("/move")
async def move_file(
    guest: TheGuest, request: MoveFile, idempotency_key: IdempotencyKey = None
) -> FileEntry:
    """Move or rename a file or directory."""
    return await files.move(guest, request, idempotency_key)


@router.post("/mkdir")
async def make_directory(guest: TheGuest, request: MakeDirectory) -> FileEntry:
    """Create a directory and any missing parents, like `mkdir -p`."""
    return await files.make_directory(guest, request)


@router.post("/symlink")
async def make_symlink(guest: TheGuest, request: MakeSymlink) -> FileEntry:
    """Create a symbolic link."""
    return await files.make_symlink(guest, request)


@router.get("/watch", response_class=Response, responses={200: DOCUMENTED_EVENTS})
async def watch_directory(stream: AStream, query: Annotated[TreeQuery, Query()]) -> Response:
    """Stream a directory's changes as events.

    The stream sends `start` once the watch is active, and then a `change` event for each change.
    """
    changes = await files.watch(stream, query.path, query.user, query.recursive)

    async def events() -> AsyncIterator[bytes]:
        yield event("start", Model())
        async for change in changes:
            yield event("change", change)

    return event_response(stream.wait_seconds, events())


def _exact_path(http: Request) -> bytes:
    """Return the query's `path` as it was sent. Starlette replaces bytes that are not UTF-8."""
    query = parse_qs(http.scope["query_string"].decode("latin-1"), encoding="latin-1")
    path: str = query["path"][-1]
    return path.encode("latin-1")
