"""Range requests to a host whose replies are masked. Everything here is free of I/O.

A range could begin or end inside a credential's value, and a part of a value cannot be recognised.
So the host is asked for one wider range, that range is masked, and the guest gets the bytes that it
asked for. A byte is passed on only if a full margin around the byte has been seen.
"""

import re
import secrets
from collections import deque
from dataclasses import dataclass, replace
from http import HTTPStatus

from fireyard.gateway.denial import DenialError
from fireyard.gateway.http.messages import HttpError, HttpRequest, HttpResponse
from fireyard.model import limits
from fireyard.serving.headers import Headers, values_of, without

# Azure's clients name their ranges in a header of their own, which wins over `Range`.
_RANGE_HEADERS = (b"x-ms-range", b"range")
_RANGE = re.compile(rb"([0-9]{1,19})-([0-9]{0,19})|-([0-9]{1,19})")
_IN_BYTES = re.compile(rb"\s*bytes", re.IGNORECASE)
_CONTENT_RANGE = re.compile(rb"bytes[ =]+([0-9]{1,19})-([0-9]{1,19})/([0-9]{1,19}|\*)")
# A checksum of a range is wrong for other bytes, and would reveal a value one byte at a time.
_CHECKSUMS = {b"content-md5", b"content-digest", b"x-ms-content-crc64"}
_FRAMING = {b"content-range", b"content-length"}


@dataclass(frozen=True, slots=True)
class _Asked:
    """One range of a request. With no `first`, the range is the final `last` bytes."""

    first: int | None
    last: int | None

    def within(self, total: int | None, fallback_end: int) -> range:
        """Return the byte positions in a resource of `total` bytes, whose length may be unknown."""
        end = fallback_end if total is None else total
        if self.first is not None:
            return range(self.first, end if self.last is None else min(end, self.last + 1))
        if total is None:
            raise HttpError("the host did not give the length that a range from the end needs")
        return range(max(0, total - (self.last or 0)), total)


class Selection:
    """Picks the guest's ranges out of the masked bytes of the host's wider range."""

    def __init__(self, served: range, parts: list[tuple[bytes, range]], ending: bytes) -> None:
        """Each item of `parts` is a multipart header to insert, and the range that follows."""
        self._position = served.start
        self._end = served.stop
        self._parts = deque(parts)
        self._ending = ending

    def take(self, data: bytes) -> bytes:
        """Return the guest's share of the next bytes of the host's reply."""
        start, self._position = self._position, self._position + len(data)
        taken = []
        while self._parts and self._parts[0][1].start < self._position:
            before, part = self._parts.popleft()
            taken += [before, data[part.start - start : part.stop - start]]
            if part.stop > self._position:
                self._parts.appendleft((b"", range(self._position, part.stop)))
        return b"".join(taken)

    def finish(self, last_data: bytes) -> bytes:
        """Return the last bytes for the guest. Raise `HttpError` if the length was wrong."""
        if self._position + len(last_data) != self._end:
            raise HttpError("the reply does not have the length of its Content-Range")
        return self.take(last_data) + self._ending


class Ranges:
    """The byte ranges of one request, which may have none."""

    def __init__(self, request: HttpRequest, margin: int) -> None:
        """`margin` must be at least the length of the longest value, less one."""
        self.margin = margin
        self._method = request.method
        self._names_range = any(values_of(request.headers, name) for name in _RANGE_HEADERS)
        is_download = request.method in (b"GET", b"POST")
        self._header, self._asked = _read_ranges(request.headers if is_download else [])

    @property
    def count(self) -> int:
        """The number of ranges that the guest requested."""
        return len(self._asked)

    def widen(self, request: HttpRequest) -> HttpRequest:
        """Return the request with one range, which covers all of the guest's and their margins."""
        if not self._asked:
            return request
        firsts = [asked.first for asked in self._asked if asked.first is not None]
        lasts = [asked.last for asked in self._asked if asked.last is not None]
        if not firsts:
            wider = b"-%d" % (max(lasts) + self.margin)
        elif len(firsts) < len(self._asked):
            wider = b"0-"  # Where a range from the end begins is not yet known.
        else:
            wider = b"%d-" % max(0, min(firsts) - self.margin)
            if len(lasts) == len(self._asked):
                wider += b"%d" % (max(lasts) + self.margin)
        headers = [*without(request.headers, _RANGE_HEADERS), (self._header, b"bytes=" + wider)]
        return replace(request, headers=headers)

    def narrow(self, response: HttpResponse) -> tuple[HttpResponse, Selection | None]:
        """Return the head for the guest, and what selects its body if the reply is partial.

        Raises `HttpError` for a partial reply in which a value could go unseen.
        """
        if self._names_range:
            response = replace(response, headers=without(response.headers, _CHECKSUMS))
        stated = values_of(response.headers, b"content-range")
        if not self._is_partial(response.status, stated):
            return response, None
        if len(stated) != 1 or not (match := _CONTENT_RANGE.fullmatch(stated[0])):
            raise _unmaskable()
        served = range(int(match[1]), int(match[2]) + 1)
        total = None if match[3] == b"*" else int(match[3])
        is_everything = (served.start, served.stop) == (0, total)
        if is_everything and not self._asked:
            return response, None
        is_encoded = set(values_of(response.headers, b"content-encoding")) - {b"identity"}
        if is_encoded and is_everything:
            return _with(response, HTTPStatus.OK, without(response.headers, _FRAMING)), None
        if is_encoded or not self._asked or not served:
            raise _unmaskable()
        return self._select(response, served, total)

    def _is_partial(self, status: int, stated: list[bytes]) -> bool:
        if self._method == b"HEAD":
            return False
        is_in_bytes = any(map(_IN_BYTES.match, stated))
        if status == HTTPStatus.PARTIAL_CONTENT:
            # Some APIs page through lists with ranges of items.
            return is_in_bytes or not stated
        return status == HTTPStatus.OK and self._method == b"GET" and is_in_bytes

    def _select(
        self, response: HttpResponse, served: range, total: int | None
    ) -> tuple[HttpResponse, Selection]:
        headers = without(response.headers, _FRAMING)
        length = b"*" if total is None else b"%d" % total
        wanted = _merged([asked.within(total, served.stop) for asked in self._asked])
        if not wanted and total is not None:
            headers += [(b"Content-Range", b"bytes */" + length), (b"Content-Length", b"0")]
            status = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
            return _with(response, status, headers), Selection(served, [], b"")
        # A host may serve less than it was asked for.
        first = served.start and served.start + self.margin
        stop = served.stop if served.stop == total else served.stop - self.margin
        parts = _merged([range(max(part.start, first), min(part.stop, stop)) for part in wanted])
        if not parts:
            raise _unmaskable()
        places = [b"bytes %d-%d/%s" % (part.start, part.stop - 1, length) for part in parts]
        if len(parts) == 1:
            headers.append((b"Content-Range", places[0]))
            heads, ending = [b""], b""
        else:
            headers, heads, ending = _as_multipart(headers, places)
        size = sum(map(len, [*heads, *parts, ending]))
        headers.append((b"Content-Length", b"%d" % size))
        selection = Selection(served, list(zip(heads, parts, strict=True)), ending)
        return _with(response, HTTPStatus.PARTIAL_CONTENT, headers), selection


def _read_ranges(headers: Headers) -> tuple[bytes, list[_Asked]]:
    """Return the name of the header that asks for byte ranges, and the ranges."""
    for name in _RANGE_HEADERS:
        items = values_of(headers, name)
        if not (items and items[0].startswith(b"bytes=")):
            continue
        items[0] = items[0].removeprefix(b"bytes=").strip()
        if len(items) > limits.REQUEST_RANGES:
            rule = f"the request asks for more than {limits.REQUEST_RANGES} ranges, the limit"
            raise DenialError(rule, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
        if ranges := [_read_range(item) for item in items if item]:
            return name, ranges
    return b"", []


def _read_range(item: bytes) -> _Asked:
    match = _RANGE.fullmatch(item)
    if not match or (match[2] and int(match[2]) < int(match[1])):
        rule = "the Range header is malformed. Write a range like bytes=0-99"
        raise DenialError(rule, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
    last = match[2] or match[3]
    return _Asked(int(match[1]) if match[1] else None, int(last) if last else None)


def _merged(parts: list[range]) -> list[range]:
    """Sort the ranges, join those that overlap, and drop those that are empty."""
    merged: list[range] = []
    for part in sorted(filter(None, parts), key=lambda part: part.start):
        if merged and part.start < merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, part.stop))
        else:
            merged.append(part)
    return merged


def _as_multipart(headers: Headers, places: list[bytes]) -> tuple[Headers, list[bytes], bytes]:
    """Return the reply's headers, the head of each part, and what follows the last part."""
    boundary = secrets.token_hex(16).encode()
    kinds = [value for name, value in headers if name.lower() == b"content-type"]
    kind = kinds[0] if kinds and len(kinds[0]) <= limits.KIB // 8 else b"application/octet-stream"
    start = b"\r\n--%s\r\nContent-Type: %s\r\nContent-Range: " % (boundary, kind)
    multipart = (b"Content-Type", b"multipart/byteranges; boundary=" + boundary)
    return (
        [*without(headers, {b"content-type"}), multipart],
        [start + place + b"\r\n\r\n" for place in places],
        b"\r\n--%s--\r\n" % boundary,
    )


def _with(response: HttpResponse, status: HTTPStatus, headers: Headers) -> HttpResponse:
    return replace(response, status=status.value, reason=status.phrase.encode(), headers=headers)


def _unmaskable() -> HttpError:
    return HttpError("the partial reply could hide a part of a credential")
