"""Responses that stream a guest's files, with support for the Range header."""

import re

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Send

from fireyard.control.guest import files
from fireyard.model.errors import Code, FireyardError, RangeError
from fireyard.serving import logs
from fireyard.serving.problems import problem_response

_ONE_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")
# A guest's file must never be run as a page of this origin.
NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}


class GuestBytesResponse(StreamingResponse):
    """A response body that is streamed from a guest."""

    media_type = "application/octet-stream"

    async def stream_response(self, send: Send) -> None:
        """Send the body. An error leaves the response unfinished, so the client detects it."""
        try:
            await super().stream_response(send)
        except FireyardError as error:
            logs.bind(code=error.code)


def download_response(download: files.Download, range_header: str) -> Response:
    """Return a response with the file, or with the part that `range_header` selects."""
    size = download.entry.size
    headers = {"Accept-Ranges": "bytes", **NO_SNIFFING}
    part = parse_range(range_header, size)
    start, end = part or (0, size)
    if part and start >= end:
        detail = f"Range: the file has {size} bytes."
        response = problem_response(RangeError(Code.RANGE_NOT_SATISFIABLE, detail, "Range"))
        response.headers["Content-Range"] = f"bytes */{size}"
        return response
    if part:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    headers["Content-Length"] = str(end - start)
    return GuestBytesResponse(download.read(start, end), 206 if part else 200, headers)


def parse_range(header: str, size: int) -> tuple[int, int] | None:
    """Return the requested half-open range, or None for the whole file.

    HTTP lets a server ignore a Range header, so only a single well-formed range is honoured.
    """
    match = _ONE_RANGE.fullmatch(header.strip().lower())
    first, last = match.groups() if match else ("", "")
    if not first:
        return (max(0, size - int(last)), size) if last else None
    if not last:
        return int(first), size
    return (int(first), min(size, int(last) + 1)) if int(last) >= int(first) else None
