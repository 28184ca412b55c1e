"""The agent's entry point."""

import gc
import os
import resource
import sys
import threading

from . import cgroups, root
from .server import Server

_THREAD_STACK_BYTES = 512 * 1024
_OPEN_FILES = (65_536, 1_048_576)


def main(transport: str) -> None:
    """Set up the agent's limits and cgroups, and serve the host over vsock or a serial port."""
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    threading.stack_size(_THREAD_STACK_BYTES)
    root.prepare()
    cgroups.prepare()
    server = Server(transport)
    # The collector would otherwise write to every page that clones share.
    gc.freeze()
    if transport == "vsock":
        server.serve_vsock()
    else:
        server.serve_serial()


if __name__ == "__main__":
    main(sys.argv[1])
