"""Edge-triggered notification of socket events.

An event loop reports that a peer has left only by reading from the socket, or by calling back for
as long as data is unread. The gateway leaves data in the kernel until it can pass the data on, so
it needs edge-triggered events.
"""

import asyncio
import select
import socket
from collections.abc import Callable

_EVENTS = select.EPOLLIN | select.EPOLLOUT | select.EPOLLRDHUP | select.EPOLLET


class Poller:
    """Calls back, with a mask of epoll events, each time that a watched socket changes."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[int], None]] = {}

    def watch(self, sock: socket.socket, callback: Callable[[int], None]) -> None:
        """Call `callback` each time that the socket's state changes."""
        self._epoll.register(sock, _EVENTS)
        if not self._callbacks:
            asyncio.get_running_loop().add_reader(self._epoll.fileno(), self._dispatch)
        self._callbacks[sock.fileno()] = callback

    def forget(self, sock: socket.socket) -> None:
        """Stop watching. Call this before the socket is closed."""
        self._epoll.unregister(sock)
        del self._callbacks[sock.fileno()]
        if not self._callbacks:
            asyncio.get_running_loop().remove_reader(self._epoll.fileno())

    def _dispatch(self) -> None:
        for descriptor, events in self._epoll.poll(0):
            if callback := self._callbacks.get(descriptor):
                callback(events)
