"""A sandbox's network: a namespace with `lo` and one tap device, and no route out.

Every namespace has the same addresses, so a snapshot restores anywhere. A namespace has no name or
mount. Only the VMM and the gateway's listeners keep it alive, so it cannot leak.

Every address is local to the namespace, so no packet could be forwarded even if there were a route.
Packets reach the listeners unchanged. That needs no connection tracking, so a guest has no table to
fill.
"""

import ctypes
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pyroute2 import IPRoute

from fireyard.model.gateway import GATEWAY_ADDRESS, GUEST_ADDRESS
from fireyard.system.programs import run
from fireyard.worker.vmm.vm import Vm

TAP_NAME = "tap0"
GUEST_MAC = "06:00:c0:00:00:02"
PREFIX_LENGTH = 30

_TAP_MAC = "06:00:c0:00:00:01"
_CLONE_NEWNET = 0x40000000
_LOOPBACK_INDEX = 1
_DNS_PORT = 53
_TCP_PORT = 1
TO_GATEWAY = f"tproxy ip to {GATEWAY_ADDRESS}:{_TCP_PORT} accept"

# With no listener a `tproxy` rule does not match. Refusing, rather than dropping, then lets a
# program in the guest fail at once.
_RULESET = f"""
table inet fireyard {{
    chain from_guest {{
        type filter hook prerouting priority raw; policy drop;
        iifname != "{TAP_NAME}" accept
        meta nfproto != ipv4 drop
        ip saddr != {GUEST_ADDRESS} drop
        udp dport {_DNS_PORT} tproxy ip to {GATEWAY_ADDRESS}:{_DNS_PORT} accept
        meta l4proto tcp {TO_GATEWAY}
        meta l4proto tcp reject with tcp reset
        reject with icmpx admin-prohibited
    }}
    chain forward {{
        type filter hook forward priority filter; policy drop;
    }}
}}
"""

_libc = ctypes.CDLL(None, use_errno=True)


def enter_empty_network() -> None:
    """Move the calling thread permanently into a new namespace that has only `lo`."""
    _require(_libc.unshare(_CLONE_NEWNET), "make")
    with IPRoute() as links:
        links.link("set", index=_LOOPBACK_INDEX, state="up")


def enter_new_network(tap_owner: int) -> None:
    """Move the calling thread permanently into a new sandbox namespace."""
    _require(_libc.unshare(_CLONE_NEWNET), "make")
    # A new namespace copies the host's IPv4 settings.
    Path("/proc/sys/net/ipv4/ip_forward").write_text("0")
    if (ipv6 := Path("/proc/sys/net/ipv6/conf/default/disable_ipv6")).exists():
        ipv6.write_text("1")
    run("nft", "-f", "-", stdin=_RULESET.encode())
    with IPRoute() as links:
        links.link("add", ifname=TAP_NAME, kind="tuntap", mode="tap", uid=tap_owner)
        (tap,) = links.link_lookup(ifname=TAP_NAME)
        links.addr("add", index=tap, address=GATEWAY_ADDRESS, prefixlen=PREFIX_LENGTH)
        links.link("set", index=tap, address=_TAP_MAC, state="up")
        links.link("set", index=_LOOPBACK_INDEX, state="up")
        links.route("add", dst="0.0.0.0/0", oif=_LOOPBACK_INDEX, type="local", scope="host")


def namespace_of(vm: Vm) -> Path:
    """Return the path of the VM's network namespace.

    The VMM is found by its uid. KVM also puts kernel threads in a VM's cgroup, and those threads
    are in the host's namespace.
    """
    for pid in vm.cgroup.pids():
        if f"\nUid:\t{vm.uid}\t" in Path(f"/proc/{pid}/status").read_text():
            return Path(f"/proc/{pid}/ns/net")
    raise ProcessLookupError(f"{vm.id} has no VMM")


@contextmanager
def listeners_in(namespace: Path) -> Iterator[list[socket.socket]]:
    """Yield the DNS and TCP sockets for guest traffic. This fails while a gateway has them."""
    with ExitStack() as stack:
        with inside(namespace):
            queries = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            connections = stack.enter_context(socket.socket(type=socket.SOCK_STREAM))
            socket.if_nametoindex(TAP_NAME)  # Fails if the process id has been reused.
        connections.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        for listener, port in ((queries, _DNS_PORT), (connections, _TCP_PORT)):
            listener.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
            listener.bind((GATEWAY_ADDRESS, port))
        connections.listen()
        yield [queries, connections]


@contextmanager
def inside(namespace: Path) -> Iterator[None]:
    """Move this thread into the namespace for the block, which must therefore never await."""
    with open("/proc/thread-self/ns/net") as home, namespace.open() as away:
        _require(_libc.setns(away.fileno(), _CLONE_NEWNET), "enter")
        try:
            yield
        finally:
            _require(_libc.setns(home.fileno(), _CLONE_NEWNET), "leave")


def _require(result: int, doing: str) -> None:
    if result != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot {doing} a network namespace: {os.strerror(code)}")
