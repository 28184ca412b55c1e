"""`/volumecontent`: a volume's files, authenticated by the volume's token."""

import posixpath
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field, PositiveInt

from fireyard.control.guest import files
from fireyard.control.guest.streams import Stream
from fireyard.control.http.e2b.common import tokens
from fireyard.control.http.e2b.common.wire import Body, Json, invalid
from fireyard.control.http.e2b.envd import entries
from fireyard.control.http.e2b.volumes.access import MountedVolume, mounted
from fireyard.control.http.shared.dependencies import Bearer, TheServices
from fireyard.control.http.shared.queries import QueryString
from fireyard.control.wiring import Services
from fireyard.model.errors import AuthenticationError, Code, ConflictError
from fireyard.model.fields import GuestPath
from fireyard.model.files import MakeDirectory
from fireyard.model.guest_protocol.files import DetailedFileEntry
from fireyard.store.tenancy.keys import Caller

router = APIRouter(prefix="/volumecontent/{volume_id}")

_Id = Annotated[int, Field(ge=0, lt=2**32 - 1)]


class Ownership(Body):
    """The owner and mode to give a file. None leaves a value unchanged."""

    uid: _Id | None = None
    gid: _Id | None = None
    mode: Annotated[int, Field(ge=0, le=0o7777)] | None = None


class PathQuery(QueryString):
    """A path in the volume."""

    path: GuestPath


class ListQuery(PathQuery):
    """A directory, and the depth to list."""

    depth: PositiveInt = 1


class WriteQuery(Ownership):
    """The path, owner and mode of a new file or directory."""

    path: GuestPath
    force: bool | None = None


@dataclass(frozen=True)
class _Grant:
    services: Services
    caller: Caller
    volume_id: str

    def open(self, writes: bool = False) -> AbstractAsyncContextManager[MountedVolume]:
        return mounted(self.services, self.caller, self.volume_id, writes)

    def stream(self, volume: MountedVolume) -> AbstractAsyncContextManager[Stream]:
        return self.services.streams.open(volume.guest, self.caller)


async def _grant(services: TheServices, bearer: Bearer, volume_id: str) -> _Grant:
    caller, subject = await tokens.redeem(services, "volume", bearer.credentials if bearer else "")
    if subject != volume_id:
        raise AuthenticationError(Code.UNAUTHENTICATED, "The token is for another volume.")
    return _Grant(services, caller, volume_id)


TheGrant = Annotated[_Grant, Depends(_grant)]


@router.get("/file")
async def read_file(grant: TheGrant, query: Annotated[PathQuery, Query()]) -> Response:
    """Download a file."""

    async def content() -> AsyncIterator[bytes]:
        """Yield the length, then the bytes. The last bytes wait until the volume is released."""
        held = b""
        async with grant.open() as volume, grant.stream(volume) as stream:
            path = await volume.locate(query.path)
            download = await files.open_download(stream, path, volume.user)
            if size := download.entry.size:
                yield b"%d" % size
            async for part in download.read(0, size):
                yield held
                held = part
        yield held

    parts = content()
    if not (length := await anext(parts)):
        return Response(media_type="application/octet-stream")
    headers = {"Content-Length": length.decode(), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(parts, headers=headers, media_type="application/octet-stream")


@router.put("/file", status_code=201)
async def write_file(http: Request, grant: TheGrant, query: Annotated[WriteQuery, Query()]) -> Json:
    """Write a file. An existing file is replaced unless `force` is false."""
    async with grant.open(writes=True) as volume:
        path = await volume.locate(query.path)
        if query.force is False:
            await _require_absent(volume, path)
        size = int(http.headers.get("content-length", 0))
        async with grant.stream(volume) as stream:
            await files.upload(stream, path, volume.user, None, size, http.stream())
        return await _change(volume, path, query)


@router.get("/dir")
async def list_directory(grant: TheGrant, query: Annotated[ListQuery, Query()]) -> list[Json]:
    """List a directory, to the requested depth."""
    async with grant.open() as volume:
        top = await volume.locate(query.path)
        found = await entries.walk(volume.guest, top, volume.user, query.depth)
    return [
        _describe(volume, entry) for entry in found if volume.within(entry.path) != "/lost+found"
    ]


@router.post("/dir", status_code=201)
async def make_directory(grant: TheGrant, query: Annotated[WriteQuery, Query()]) -> Json:
    """Create a directory. With `force`, parents are created and the directory may exist."""
    async with grant.open(writes=True) as volume:
        path = await volume.locate(query.path)
        if not query.force:
            await _require_absent(volume, path)
            await entries.describe(volume.guest, posixpath.dirname(path), volume.user)
        request = MakeDirectory.model_construct(path=path, user=volume.user)
        await files.make_directory(volume.guest, request)
        return await _change(volume, path, query)


@router.get("/path")
async def stat_path(grant: TheGrant, query: Annotated[PathQuery, Query()]) -> Json:
    """Get a file's metadata. A final symbolic link is not followed."""
    async with grant.open() as volume:
        path = await volume.locate(query.path, follows=False)
        return _describe(volume, await entries.describe(volume.guest, path, volume.user))


@router.patch("/path")
async def change_path(
    grant: TheGrant, query: Annotated[PathQuery, Query()], body: Ownership
) -> Json:
    """Change a file's owner or mode."""
    async with grant.open(writes=True) as volume:
        return await _change(volume, await volume.locate(query.path), body)


@router.delete("/path", status_code=204)
async def remove_path(grant: TheGrant, query: Annotated[PathQuery, Query()]) -> None:
    """Remove a file or a directory tree."""
    async with grant.open(writes=True) as volume:
        if (path := await volume.locate(query.path, follows=False)) == volume.root:
            raise invalid("path", "the root of a volume cannot be removed")
        await files.remove(volume.guest, path, volume.user, True, None)


async def _require_absent(volume: MountedVolume, path: str) -> None:
    if await entries.find(volume.guest, path, volume.user):
        raise ConflictError(Code.FILE_EXISTS, f"{volume.within(path)} already exists.")


async def _change(volume: MountedVolume, path: str, body: Ownership) -> Json:
    guest, user = volume.guest, volume.user
    await entries.change(guest, path, user, uid=body.uid, gid=body.gid, mode=body.mode)
    return _describe(volume, await entries.describe(guest, path, user))


def _describe(volume: MountedVolume, entry: DetailedFileEntry) -> Json:
    path = volume.within(entry.path)
    return {
        "name": posixpath.basename(path) or "/",
        "type": "unknown" if entry.type == "other" else entry.type,
        "path": path,
        **entry.model_dump(include={"size", "mode", "uid", "gid"}),
        "atime": entry.accessed_at,
        "mtime": entry.modified_at,
        "ctime": entry.changed_at,
        **({"target": entry.target} if entry.target else {}),
    }
