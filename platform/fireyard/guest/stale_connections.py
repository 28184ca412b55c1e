"""Ending the connections to the outside that a snapshot has brought along.

The gateway's ends of those connections are gone. A process that only waits for a reply sends
nothing, so it would never learn that.
"""

import os
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path

from . import linux

_ESTABLISHED, _FIN_WAIT_1, _FIN_WAIT_2 = "01", "04", "05"
_NETLINK_SOCK_DIAG, _SOCK_DESTROY, _REQUEST_WITH_ACK = 4, 21, 0x5
_REQUEST = struct.Struct("=IHHII BBBxI 2s2s16s16sIQ")
_ANY_STATE, _NO_COOKIE = 2**32 - 1, 2**64 - 1
_MAPPED_PREFIX = "0000000000000000FFFF0000"
_LOOPBACK = (0x7F, 0xFF)

Connection = tuple[int, int, int, int]
"""The local address and port, and the remote address and port. Addresses are as in /proc."""


def end_all(*, own_address: str) -> None:
    """Abort each TCP connection that leaves the VM, including those of containers."""
    own = (int.from_bytes(socket.inet_aton(own_address), "little"), 2**32 - 1)
    inside = [_LOOPBACK, own, *_list_inner_networks()]
    for process in _one_process_for_each_namespace():
        with suppress(FileNotFoundError, ProcessLookupError):
            stale = [it for it in _list_connections(process) if not _is_in(it[2], inside)]
            if stale:  # A thread can change its namespace without affecting the agent.
                thread = threading.Thread(target=_abort, args=(process, stale))
                thread.start()
                thread.join()


def _one_process_for_each_namespace() -> list[Path]:
    found: dict[str, Path] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            found.setdefault(os.readlink(f"/proc/{name}/ns/net"), Path("/proc", name))
    return list(found.values())


def _list_inner_networks() -> list[tuple[int, int]]:
    """Return the network and mask of each route that stays inside the VM, such as Docker's."""
    routes = map(str.split, Path("/proc/net/route").read_text().splitlines()[1:])
    return [(int(it[1], 16), int(it[7], 16)) for it in routes if it[0] != "eth0"]


def _list_connections(process: Path) -> list[Connection]:
    found = []
    for table in ("net/tcp", "net/tcp6"):
        for line in (process / table).read_text().splitlines()[1:]:
            _, local, remote, state, _ = line.replace(_MAPPED_PREFIX, "").split(None, 4)
            if state in (_ESTABLISHED, _FIN_WAIT_1, _FIN_WAIT_2) and remote.index(":") == 8:
                ours, our_port, theirs, their_port = f"{local}:{remote}".split(":")
                found.append(
                    (int(ours, 16), int(our_port, 16), int(theirs, 16), int(their_port, 16))
                )
    return found


def _is_in(address: int, networks: list[tuple[int, int]]) -> bool:
    return any(address & mask == network for network, mask in networks)


def _abort(process: Path, connections: list[Connection]) -> None:
    with (process / "ns/net").open("rb") as namespace:
        linux.enter_network_namespace(namespace.fileno())
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        for ours, our_port, theirs, their_port in connections:
            kernel.send(
                _REQUEST.pack(
                    *(_REQUEST.size, _SOCK_DESTROY, _REQUEST_WITH_ACK, 0, 0),
                    *(socket.AF_INET, socket.IPPROTO_TCP, 0, _ANY_STATE),
                    *(our_port.to_bytes(2), their_port.to_bytes(2)),
                    *(ours.to_bytes(4, "little"), theirs.to_bytes(4, "little"), 0, _NO_COOKIE),
                )
            )
            kernel.recv(1024)
