"""The kernel's buffers for a sandbox's sockets, as the kernel reports them."""

import socket
from contextlib import ExitStack

from fireyard.gateway.quotas.socket_buffers import SocketBuffers

KIB = 1024


def size_of(connection, option):
    return connection.getsockopt(socket.SOL_SOCKET, option)


def test_sockets_past_the_first_128_get_small_buffers_until_some_are_closed():
    buffers = SocketBuffers()
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(130)]
        for connection in sockets[:129]:
            buffers.add(connection, may_grow=False)
        buffers.remove(sockets[0])
        buffers.add(sockets[129], may_grow=False)

        sizes = [size_of(connection, socket.SO_SNDBUF) for connection in sockets[127:]]

    assert sizes == [128 * KIB, 32 * KIB, 128 * KIB]


def test_a_buffer_that_grows_past_the_budget_is_shrunk(monkeypatch):
    monkeypatch.setattr("fireyard.gateway.quotas.socket_buffers._GROWTH_BYTES", 200 * KIB)
    buffers = SocketBuffers()
    with socket.socket() as first, socket.socket() as second:
        for connection in (first, second):
            buffers.add(connection, may_grow=True)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 * KIB)  # It is doubled.
            buffers.note_traffic(connection, socket.SO_RCVBUF, 64 * KIB)

        assert [size_of(s, socket.SO_RCVBUF) for s in (first, second)] == [256 * KIB, 128 * KIB]
