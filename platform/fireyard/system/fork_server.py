"""Starting copies of this process on demand, without importing the program again.

A process with threads or an event loop cannot fork safely. So a helper is forked before either
exists, and later copies are forked from the helper. They share its memory pages.
"""

import gc
import logging
import os
import signal
import socket
from collections.abc import Callable

log = logging.getLogger(__name__)


class ForkServer:
    """Runs `main` in a new process for each socket that is sent. Create this before any thread."""

    def __init__(self, main: Callable[[socket.socket], None]) -> None:
        self._requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        gc.freeze()  # A collection would write to every shared page.
        if os.fork() == 0:
            self._requests.close()
            _fork_on_request(theirs, main)
        theirs.close()

    def start(self, argument: socket.socket) -> None:
        """Start a process that gets a copy of the socket. Raise `OSError` if the helper is gone."""
        socket.send_fds(self._requests, [b"start"], [argument.fileno()])


def _fork_on_request(requests: socket.socket, main: Callable[[socket.socket], None]) -> None:
    """Never returns. The helper exits when the process that created it does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        while descriptors := socket.recv_fds(requests, 16, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as argument:
                if os.fork() == 0:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    requests.close()
                    main(argument)
                    break
    except Exception:
        log.exception("a forked process failed")
    finally:
        os._exit(0)
