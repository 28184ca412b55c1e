"""Downloads that a sandbox starts and never reads."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fireyard.bench.isolated import origin
from fireyard.system.programs import HostError
from fireyard.worker.network import inside

_REQUEST = f"GET /bulk HTTP/1.1\r\nHost: {origin.NAME}\r\n\r\n".encode()
_TIMEOUT_SECONDS = 60


@contextmanager
def unread_downloads(namespace: Path, count: int) -> Iterator[None]:
    """Hold `count` HTTPS downloads open in a sandbox's namespace. Only their status is read."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    with ExitStack() as stack:
        for _ in range(count):
            with inside(namespace):
                plain = socket.create_connection((origin.ADDRESS, origin.PORT), _TIMEOUT_SECONDS)
            connection = stack.enter_context(tls.wrap_socket(plain, server_hostname=origin.NAME))
            connection.sendall(_REQUEST)
            if not (status := connection.recv(200)).startswith(b"HTTP/1.1 200"):
                raise HostError(f"The gateway did not serve a download: {status!r}")
        yield
