"""`filesystem.Filesystem`: the calls that act on names."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import AfterValidator, NonNegativeInt

from fireyard.control.guest import files
from fireyard.control.http.e2b.common.wire import Body, Json, invalid
from fireyard.control.http.e2b.envd import entries
from fireyard.control.http.e2b.envd.dependencies import TheVisit
from fireyard.model import limits
from fireyard.model.errors import Code, ConflictError
from fireyard.model.fields import GuestPath, text_within
from fireyard.model.files import MakeDirectory, MoveFile

router = APIRouter(prefix="/filesystem.Filesystem")


class AtPath(Body):
    path: Annotated[str, AfterValidator(text_within(limits.PATH_BYTES))] = ""


class ListDir(AtPath):
    depth: NonNegativeInt = 1


class Move(Body):
    source: GuestPath
    destination: GuestPath


@router.post("/Stat")
async def stat_file(visit: TheVisit, asked: AtPath) -> Json:
    entry = await entries.describe(visit.guest, asked.path, visit.file_user)
    return {"entry": entries.to_message(entry)}


@router.post("/ListDir")
async def list_directory(visit: TheVisit, asked: ListDir) -> Json:
    found = await entries.walk(visit.guest, asked.path, visit.file_user, asked.depth)
    return {"entries": [entries.to_message(entry) for entry in found]}


@router.post("/MakeDir")
async def make_directory(visit: TheVisit, asked: AtPath) -> Json:
    if existing := await entries.find(visit.guest, asked.path, visit.file_user):
        if "directory" not in (existing.type, existing.leads_to):
            raise invalid("path", f"{existing.path} exists, and is not a directory")
        raise ConflictError(Code.FILE_EXISTS, f"{existing.path} already exists.")
    request = MakeDirectory.model_construct(path=asked.path, user=visit.file_user)
    await files.make_directory(visit.guest, request)
    return await stat_file(visit, asked)


@router.post("/Move")
async def move_file(visit: TheVisit, asked: Move) -> Json:
    request = MoveFile.model_construct(**asked.model_dump(), user=visit.file_user)
    await files.move(visit.guest, request, None)
    return await stat_file(visit, AtPath(path=asked.destination))


@router.post("/Remove")
async def remove_file(visit: TheVisit, asked: AtPath) -> Json:
    """It need not exist."""
    if await entries.find(visit.guest, asked.path, visit.file_user):
        await files.remove(visit.guest, asked.path, visit.file_user, True, None)
    return {}
