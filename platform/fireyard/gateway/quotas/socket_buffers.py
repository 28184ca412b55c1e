"""Bounds on the kernel's buffers for one sandbox's sockets.

By default Linux grows each buffer to several MiB, and charges that memory to the gateway's cgroup.
Only a distant host needs large buffers, so only sockets to hosts may grow, within a shared budget.
"""

import socket
from dataclasses import dataclass, field

from fireyard.model import limits

_USUAL_SIZES = {socket.SO_RCVBUF: 128 * limits.KIB, socket.SO_SNDBUF: 128 * limits.KIB}
_SMALL_SIZES = {socket.SO_RCVBUF: 64 * limits.KIB, socket.SO_SNDBUF: 32 * limits.KIB}
_USUAL_SOCKETS = 128
_GROWTH_BYTES = 16 * limits.MIB
_CHECK_EVERY_BYTES = 64 * limits.KIB


@dataclass(slots=True)
class _Buffer:
    growth: int = 0
    unchecked_bytes: int = 0


@dataclass
class SocketBuffers:
    """Sizes the buffers of a sandbox's sockets. Past 128 sockets, new sockets get small buffers."""

    _usual: set[socket.socket] = field(default_factory=set)
    _growing: dict[tuple[socket.socket, int], _Buffer] = field(default_factory=dict)
    _growth: int = 0

    def add(self, sock: socket.socket, may_grow: bool) -> None:
        """Fix a new socket's buffer sizes, or leave them to autotuning if they may grow."""
        is_usual = len(self._usual) < _USUAL_SOCKETS
        if is_usual:
            self._usual.add(sock)
        for option, size in (_USUAL_SIZES if is_usual else _SMALL_SIZES).items():
            if is_usual and may_grow:
                self._growing[sock, option] = _Buffer()
            else:
                _fix_size(sock, option, size)

    def note_traffic(self, sock: socket.socket, option: int, size: int) -> None:
        """Count how far traffic has grown a buffer, and shrink the buffer if it is over budget."""
        if (buffer := self._growing.get((sock, option))) is None:
            return
        buffer.unchecked_bytes += size
        if buffer.unchecked_bytes < _CHECK_EVERY_BYTES:
            return
        growth = max(0, sock.getsockopt(socket.SOL_SOCKET, option) - _USUAL_SIZES[option])
        if self._growth + growth - buffer.growth > _GROWTH_BYTES:
            # Its earlier growth stays counted, because that much may still be buffered.
            _fix_size(sock, option, _USUAL_SIZES[option] + buffer.growth)
        else:
            self._growth += growth - buffer.growth
            buffer.growth = growth
        buffer.unchecked_bytes = 0

    def remove(self, sock: socket.socket) -> None:
        """Return a closed socket's growth to the budget."""
        self._usual.discard(sock)
        for option in _USUAL_SIZES:
            if buffer := self._growing.pop((sock, option), None):
                self._growth -= buffer.growth


def _fix_size(sock: socket.socket, option: int, size: int) -> None:
    """Set a buffer's size, which also turns autotuning off. Linux doubles the value."""
    sock.setsockopt(socket.SOL_SOCKET, option, size // 2)
