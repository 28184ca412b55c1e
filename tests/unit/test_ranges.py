"""Widening a range request, and cutting the guest's ranges out of the reply."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fireyard.gateway.denial import DenialError
from fireyard.gateway.http.messages import HttpError, HttpRequest, HttpResponse
from fireyard.gateway.http.ranges import Ranges
from harness.ranges import parts_of

DATA, MARGIN = bytes(range(100)), 7


def asking(value, name=b"Range", method=b"GET"):
    request = HttpRequest(method, b"/", b"a.test", [(name, value)] if value else [], False)
    ranges = Ranges(request, MARGIN)
    return ranges, dict(ranges.widen(request).headers)


def partial(content_range, *headers):
    return HttpResponse(206, [(b"Content-Range", content_range), *headers])


def positions(spec):
    first, _, last = spec.partition("-")
    if not first:
        return range(max(0, len(DATA) - int(last)), len(DATA))
    return range(int(first), min(len(DATA), int(last) + 1) if last else len(DATA))


spec = st.one_of(
    st.tuples(st.integers(0, 104), st.integers(0, 30)).map(lambda r: f"{r[0]}-{sum(r)}"),
    st.integers(0, 104).map("{}-".format),
    st.integers(1, 120).map("-{}".format),
)


@given(st.lists(spec, min_size=1, max_size=4), st.integers(1, 40))
def test_the_guest_gets_exactly_its_bytes_and_the_host_is_asked_for_their_margins(specs, size):
    ranges, sent = asking(f"bytes={', '.join(specs)}".encode())
    served = positions(sent[b"range"].decode().removeprefix("bytes="))
    stated = b"bytes %d-%d/100" % (served.start, served.stop - 1)

    head, selection = ranges.narrow(partial(stated))
    body = DATA[served.start : served.stop]
    body = b"".join(selection.take(body[at : at + size]) for at in range(0, len(body), size))
    body += selection.finish(b"")

    wanted = {position for spec in specs for position in positions(spec)}
    headers = {name.decode().lower(): value.decode() for name, value in head.headers}
    assert head.status == (206 if wanted else 416)
    assert int(headers["content-length"]) == len(body)
    parts = parts_of(headers, body) if wanted else []
    assert all(data == DATA[first : first + len(data)] for first, data in parts)
    assert sorted(byte for _, data in parts for byte in data) == sorted(wanted)
    near = {at + step for at in wanted for step in (-MARGIN, MARGIN)} & set(range(len(DATA)))
    assert near <= set(served)


def test_a_host_that_serves_less_than_was_asked_loses_the_margin_at_its_cut():
    ranges, _ = asking(b"bytes=20-")

    head, selection = ranges.narrow(partial(b"bytes 13-49/100"))

    assert dict(head.headers)[b"Content-Range"] == b"bytes 20-42/100"
    assert selection.finish(DATA[13:50]) == DATA[20:43]


@pytest.mark.parametrize(
    ("asked", "reply"),
    [
        (None, partial(b"bytes 0-9/100")),
        (None, HttpResponse(200, [(b"Content-Range", b"bytes 0-9/100")])),
        (None, HttpResponse(206, [(b"Content-Type", b"multipart/byteranges; boundary=x")])),
        (b"items=0-9", partial(b"bytes 0-9/100")),
        (b"bytes=20-22", partial(b"bytes 20-22/100")),
        (b"bytes=0-22", partial(b"bytes 0-29/100", (b"Content-Encoding", b"gzip"))),
        (b"bytes=-5", partial(b"bytes 88-99/*")),
    ],
)
def test_a_partial_reply_without_margins_is_refused(asked, reply):
    with pytest.raises(HttpError):
        asking(asked)[0].narrow(reply)


def test_a_body_that_is_shorter_than_its_range_is_not_finished():
    _, selection = asking(b"bytes=0-9")[0].narrow(partial(b"bytes 0-16/100"))

    with pytest.raises(HttpError):
        selection.finish(DATA[:12])


def test_checksums_of_a_range_are_removed():
    reply = partial(b"bytes 0-16/100", (b"Content-MD5", b"x"), (b"ETag", b"y"))

    head, _ = asking(b"bytes=0-9", b"x-ms-range")[0].narrow(reply)

    assert set(dict(head.headers)) == {b"ETag", b"Content-Range", b"Content-Length"}


def test_ranges_of_items_and_of_uploads_are_left_alone():
    ranges, sent = asking(b"0-9")
    page = partial(b"0-9/100")

    assert (sent, ranges.narrow(page)) == ({b"Range": b"0-9"}, (page, None))
    assert asking(b"bytes=0-9", b"x-ms-range", b"PUT")[1] == {b"x-ms-range": b"bytes=0-9"}


@pytest.mark.parametrize(
    "value", [b"bytes=9-0", b"bytes=a-b", b"bytes=0-" + b"9" * 30, b"bytes=" + b"0-0," * 300]
)
def test_a_malformed_or_excessive_range_is_refused(value):
    with pytest.raises(DenialError) as denial:
        asking(value)

    assert denial.value.status == 416
