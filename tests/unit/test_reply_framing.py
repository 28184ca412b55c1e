"""Where the gateway takes a host's HTTP/1.1 reply to end, however it is cut into pieces."""

import socket

import pytest

from fireyard.gateway.http.http1 import Http1Upstream
from fireyard.gateway.http.messages import BodyEnd, HttpError, HttpRequest
from fireyard.gateway.quotas.memory import MemoryAccount
from fireyard.gateway.quotas.rate_limiter import TrafficRateLimiter
from fireyard.gateway.transport.connection import Connection
from fireyard.gateway.transport.poller import Poller
from fireyard.gateway.transport.resources import SandboxResources

HEAD = b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n"


@pytest.fixture
async def link():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = Connection(
            socket.socket(),
            SandboxResources(TrafficRateLimiter(1e9), MemoryAccount(), Poller()),
            is_guest_side=False,
        )
        await connection.connect(*listener.getsockname())
        with listener.accept()[0] as host:
            host.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield Http1Upstream(connection), host
            connection.abort()


async def exchange(upstream, host, first, *rest):
    """Each later piece is sent once the one before has been passed on. None ends the stream."""
    await upstream.begin(HttpRequest(b"GET", b"/", b"host.test", [], False, False))
    host.sendall(first)
    await upstream.response()
    body, rest = b"", list(rest)
    while not isinstance(part := await upstream.receive(), BodyEnd):
        body += part
        if rest:
            host.sendall(piece) if (piece := rest.pop(0)) else host.shutdown(socket.SHUT_WR)
    return body


@pytest.mark.parametrize(
    "pieces",
    [
        [HEAD + b"abcdef"],
        [HEAD + b"a", b"bcdef"],
        [HEAD + b"ab", b"cde", b"f"],
        [
            HEAD.replace(b"\r\n\r\n", b"\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n"),
            b"4\r\ncdef\r\n0\r\n\r\n",
        ],
    ],
)
async def test_a_whole_reply_leaves_its_connection_fit_for_the_next(link, pieces):
    upstream, host = link

    for _ in range(2):
        assert await exchange(upstream, host, *pieces) == b"abcdef"
        assert upstream.prepare_for_reuse()
        assert upstream.is_fresh


@pytest.mark.parametrize(
    "pieces",
    [
        [HEAD + b"abcdef" + HEAD],
        [HEAD + b"ab", b"cdef" + HEAD],
        [HEAD.replace(b"OK", b"OK\r\nConnection: close") + b"ab", b"cdef"],
        [HEAD.replace(b"1.1", b"1.0") + b"ab", b"cdef"],
    ],
)
async def test_a_host_that_sends_too_much_or_means_to_close_is_not_asked_again(link, pieces):
    upstream, host = link

    assert await exchange(upstream, host, *pieces) == b"abcdef"
    assert not (upstream.prepare_for_reuse() and upstream.is_fresh)


async def test_a_body_that_is_cut_short_is_not_taken_for_whole(link):
    upstream, host = link

    with pytest.raises(HttpError, match="cut short"):
        await exchange(upstream, host, HEAD + b"ab", b"cde", None)
    assert not upstream.prepare_for_reuse()
