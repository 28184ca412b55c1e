"""envd's `filesystem.Filesystem` service: stat, list, create, move and remove."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import AfterValidator, NonNegativeInt

from fireyard.control.guest import files
from fireyard.control.http.e2b.common.wire import Body, Json, invalid
from fireyard.control.http.e2b.envd import entries
from fireyard.control.http.e2b.envd.dependencies import TheEnvdRequest
from fireyard.model import limits
from fireyard.model.errors import Code, ConflictError
from fireyard.model.fields import GuestPath, text_within
from fireyard.model.files import MakeDirectory, MoveFile

router = APIRouter(prefix="/filesystem.Filesystem")


class AtPath(Body):
    """A request about one path."""

    path: Annotated[str, AfterValidator(text_within(limits.PATH_BYTES))] = ""


class ListDir(AtPath):
    """A request to list a directory."""

    depth: NonNegativeInt = 1


class Move(Body):
    """A request to move a file or directory."""

    source: GuestPath
    destination: GuestPath


@router.post("/Stat")
async def stat_file(envd: TheEnvdRequest, body: AtPath) -> Json:
    """Get a file's metadata."""
    entry = await entries.describe(envd.guest, body.path, envd.file_user)
    return {"entry": entries.to_message(entry)}


@router.post("/ListDir")
async def list_directory(envd: TheEnvdRequest, body: ListDir) -> Json:
    """List a directory, to the requested depth."""
    found = await entries.walk(envd.guest, body.path, envd.file_user, body.depth)
    return {"entries": [entries.to_message(entry) for entry in found]}


@router.post("/MakeDir")
async def make_directory(envd: TheEnvdRequest, body: AtPath) -> Json:
    """Create a directory and its parents. An existing directory is an error."""
    if existing := await entries.find(envd.guest, body.path, envd.file_user):
        if "directory" not in (existing.type, existing.leads_to):
            raise invalid("path", f"{existing.path} exists, and is not a directory")
        raise ConflictError(Code.FILE_EXISTS, f"{existing.path} already exists.")
    request = MakeDirectory.model_construct(path=body.path, user=envd.file_user)
    await files.make_directory(envd.guest, request)
    return await stat_file(envd, body)


@router.post("/Move")
async def move_file(envd: TheEnvdRequest, body: Move) -> Json:
    """Move a file or directory."""
    request = MoveFile.model_construct(**body.model_dump(), user=envd.file_user)
    await files.move(envd.guest, request, None)
    return await stat_file(envd, AtPath(path=body.destination))


@router.post("/Remove")
async def remove_file(envd: TheEnvdRequest, body: AtPath) -> Json:
    """Remove a file or a directory tree. A missing path is not an error."""
    if await entries.find(envd.guest, body.path, envd.file_user):
        await files.remove(envd.guest, body.path, envd.file_user, True, None)
    return {}
