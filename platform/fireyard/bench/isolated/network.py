"""The pair of network namespaces. They are unnamed, so they vanish with their last process."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from pyroute2 import IPRoute

from fireyard.bench.isolated import origin
from fireyard.worker.network import enter_empty_network, inside

_OUR_ADDRESS = "198.51.100.1"


@contextmanager
def isolated_namespaces() -> Iterator[tuple[Path, Path]]:
    """Yield the platform's namespace and the origin's namespace, joined by a veth pair."""
    descriptors = [_new_namespace(), _new_namespace()]
    try:
        ours, theirs = (Path(f"/proc/{os.getpid()}/fd/{number}") for number in descriptors)
        with inside(ours), IPRoute() as links:
            peer = {"ifname": "out", "net_ns_fd": descriptors[1]}
            links.link("add", ifname="out", kind="veth", peer=peer)
        for namespace, address in ((ours, _OUR_ADDRESS), (theirs, origin.ADDRESS)):
            with inside(namespace), IPRoute() as links:
                (index,) = links.link_lookup(ifname="out")
                links.addr("add", index=index, address=address, prefixlen=30)
                links.link("set", index=index, state="up")
        yield ours, theirs
    finally:
        for number in descriptors:
            os.close(number)


def _new_namespace() -> int:
    def make() -> int:
        enter_empty_network()
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    with ThreadPoolExecutor(1) as single_use:
        return single_use.submit(make).result()
