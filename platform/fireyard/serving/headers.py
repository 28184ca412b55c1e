"""Helpers for the raw HTTP headers that a proxy forwards."""

from collections.abc import Collection, Iterable

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"transfer-encoding", b"upgrade", b"http2-settings"),
    *(b"proxy-connection", b"proxy-authorization", b"host"),
}


def values_of(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> list[bytes]:
    """Return the comma-separated items of every header called `name`, in lower case."""
    return [
        item.strip().lower()
        for found, value in headers
        if found.lower() == name
        for item in value.split(b",")
    ]


def without(headers: Iterable[tuple[bytes, bytes]], names: Collection[bytes]) -> Headers:
    """Return the headers except `names`. `X_Name` counts as `X-Name`, as in many servers."""
    return [pair for pair in headers if pair[0].lower().replace(b"_", b"-") not in names]


def capitalised(headers: Headers) -> Headers:
    """Return the headers with their names in the conventional case, as in `Content-Length`."""
    return [(b"-".join(map(bytes.capitalize, name.split(b"-"))), value) for name, value in headers]


def end_to_end(headers: Headers) -> Headers:
    """Return the headers to forward: no hop-by-hop header, Host or HTTP/2 pseudo-header."""
    unwanted = _HOP_BY_HOP.union(values_of(headers, b"connection"))
    if values_of(headers, b"transfer-encoding"):
        unwanted.add(b"content-length")
    return [pair for pair in without(headers, unwanted) if not pair[0].startswith(b":")]
