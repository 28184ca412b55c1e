"""envd's `/files`: downloads and uploads, authenticated by access token or signed URL."""

from collections.abc import AsyncIterator
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from pydantic import TypeAdapter

from fireyard.control.guest import files
from fireyard.control.guest.streams import Stream
from fireyard.control.http.e2b.common.wire import Json, invalid, translating
from fireyard.control.http.e2b.envd import entries
from fireyard.control.http.e2b.envd.dependencies import (
    AccessToken,
    EnvdRequest,
    named_sandbox,
    open_envd_request,
)
from fireyard.control.http.e2b.envd.signatures import find_signer
from fireyard.control.http.e2b.envd.upload_bodies import Form, decoded
from fireyard.control.http.shared.dependencies import TheServices
from fireyard.control.http.shared.downloads import download_response
from fireyard.control.http.shared.queries import QueryString
from fireyard.model import limits
from fireyard.model.fields import GuestPath, UserName

router = APIRouter(prefix="/files")

_LABEL_HEADER = "x-metadata-"
_PATH: TypeAdapter[str] = TypeAdapter(GuestPath)


class FileQuery(QueryString):
    """The file, the user, and the signature of a signed URL."""

    path: GuestPath | None = None
    username: UserName | None = None
    signature: str | None = None
    signature_expiration: int | None = None


TheQuery = Annotated[FileQuery, Query()]


async def _envd_request(
    services: TheServices, http: Request, query: TheQuery, token: AccessToken = ""
) -> EnvdRequest:
    if query.signature and not token:
        token = await find_signer(
            services,
            named_sandbox(services, http),
            query.signature,
            (query.path or "", "read" if http.method == "GET" else "write", query.username or ""),
            query.signature_expiration,
        )
    return await open_envd_request(services, http, token, query.username)


TheEnvdRequest = Annotated[EnvdRequest, Depends(_envd_request)]


async def _stream(envd: TheEnvdRequest) -> AsyncIterator[Stream]:
    async with envd.stream() as stream:
        yield stream


@router.get("")
async def download_file(
    envd: TheEnvdRequest,
    stream: Annotated[Stream, Depends(_stream)],
    query: TheQuery,
    range_header: Annotated[str, Header(alias="Range")] = "",
) -> Response:
    """Download a file, or a range of it."""
    download = await files.open_download(stream, _checked(query.path), envd.file_user)
    response = download_response(download, range_header)
    name = quote(download.entry.name, safe="")
    response.headers["Content-Disposition"] = f"attachment; filename*=utf-8''{name}"
    return response


@router.post("")
async def upload_files(http: Request, envd: TheEnvdRequest, query: TheQuery) -> list[Json]:
    """Write a raw body or a form's files. A URL that is signed for a path writes only there."""
    labels = _labels_of(http)
    body = decoded(http.stream(), http.headers.get("content-encoding", ""))
    content_type = http.headers.get("content-type", "")
    if not content_type.lower().startswith("multipart/form-data"):
        return [await _write(envd, _checked(query.path), body, labels)]
    form, written = Form(body, content_type), list[Json]()
    while (name := await form.next_file()) is not None:
        if written and query.path:
            cause = "with a `path`, the form may hold only one file. The first has been written"
            raise invalid("body", cause)
        written.append(await _write(envd, _checked(query.path or name), form.content(), labels))
    if not written:
        raise invalid("body", "the form has no part named `file`")
    return written


async def _write(
    envd: EnvdRequest, path: str, content: AsyncIterator[bytes], labels: dict[str, str]
) -> Json:
    async with envd.stream() as stream:
        entry = await files.upload(stream, path, envd.file_user, None, None, content)
    written: Json = {"name": entry.name, "type": "file", "path": entry.path}
    if labels:  # The oldest clients fail on any other key, but never send labels.
        await entries.change(envd.guest, entry.path, envd.file_user, labels=labels)
        written["metadata"] = labels
    return written


def _checked(path: str | None) -> str:
    with translating("path"):
        return _PATH.validate_python(path or "")


def _labels_of(http: Request) -> dict[str, str]:
    labels = {
        name.removeprefix(_LABEL_HEADER): value
        for name, value in http.headers.items()
        if name.startswith(_LABEL_HEADER)
    }
    if sum(len(name + value) for name, value in labels.items()) > limits.FILE_METADATA_BYTES:
        raise invalid("metadata", f"the limit is {limits.FILE_METADATA_BYTES} bytes")
    return labels
