"""A quiet tenant's latency while another tenant abuses a host's gateway or its boots.

The suite runs a platform of its own, with real VMs on one worker, in an isolated network.
"""

import socket
import ssl
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPException, HTTPResponse
from itertools import count
from pathlib import Path

from fireyard.bench.contention import (
    QUIET_TIMEOUT_SECONDS,
    Samples,
    TenantClient,
    compare,
    judge,
    repeating,
    sample_steadily,
)
from fireyard.bench.isolated import origin
from fireyard.bench.isolated.platform import IsolatedPlatform, open_isolated_platform
from fireyard.bench.results import Row, Rows
from fireyard.bench.target import UNPOOLED_MIB, Effort, Target
from fireyard.bench.timing import seconds_of
from fireyard.model.connection import Connection
from fireyard.system.programs import HostError
from fireyard.worker.network import inside

_DOWNLOADS = 250
_QUEUED_BOOTS = 5
_SIZE = {"memory_mib": UNPOOLED_MIB}


def measure(target: Target) -> Rows:
    """Measure a quiet tenant beside unread downloads, and then beside abandoned boots."""
    machine = target.require_machine()
    with open_isolated_platform(machine, "noisy-guests") as platform, platform.up():
        # Threads that start inside the namespace stay there. A generator must not yield inside it.
        with inside(platform.namespace):
            if (connection := Connection.read(platform.data.root)) is None:
                raise HostError("The benchmark's platform recorded no address.")
            operator = TenantClient(connection.url, connection.api_key)
            quiet, noisy = (
                operator.add_tenant("quiet"),
                operator.add_tenant("noisy", max_sandboxes=1),
            )
            downloads = _unread_downloads(platform, target.effort, quiet, noisy)
            boots = _queued_boots(target.effort, quiet, noisy)
        yield downloads
        yield boots.model_copy(update={"is_emulated": machine.config.vmm == "qemu"})


def _unread_downloads(platform: IsolatedPlatform, effort: Effort, *tenants: TenantClient) -> Row:
    """Every 10 seconds a sandbox opens 250 connections, and reads nothing from them.

    Each asks for 1 KiB, which the socket's buffer holds, or for 100 MiB, which it does not.
    """
    ids = [tenant.create(**_SIZE, network={"allow": [origin.NAME]}) for tenant in tenants]
    quiet, noisy = map(platform.open_namespace_of, ids)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE  # Only the gateway can answer.

    def fetch_page() -> None:
        with (
            _request(quiet, tls, "/page") as connection,
            closing(HTTPResponse(connection)) as reply,
        ):
            try:
                reply.begin()
                reply.read()
            except HTTPException as error:
                raise HostError(f"The gateway truncated a reply: {error!r}") from error
            if reply.status != 200:
                raise HostError(f"The gateway answered {reply.status}.")

    @contextmanager
    def downloading(path: str) -> Iterator[None]:
        with ExitStack() as connections:

            def open_again() -> None:
                connections.close()
                connections.enter_context(_request(noisy, tls, path))
                with suppress(OSError):  # The gateway may limit a sandbox's connections.
                    for _ in range(_DOWNLOADS - 1):
                        connections.enter_context(_request(noisy, tls, path, timeout_seconds=5))

            with repeating([open_again], 10):
                yield

    fetch_page()
    row = compare(
        f"HTTPS request, beside {_DOWNLOADS} unread downloads",
        partial(sample_steadily, partial(seconds_of, fetch_page), effort.of(200, quick=30), 0.1),
        harmless=downloading("/page"),
        abuse=downloading("/bulk"),
    )
    for tenant, sandbox_id in zip(tenants, ids, strict=True):
        tenant.request("DELETE", f"/v1/sandboxes/{sandbox_id}")
    return row


def _request(
    namespace: Path, tls: ssl.SSLContext, path: str, timeout_seconds: float = QUIET_TIMEOUT_SECONDS
) -> ssl.SSLSocket:
    """Send a request to the origin from a sandbox's namespace, and return the connection."""
    with inside(namespace):
        plain = socket.create_connection((origin.ADDRESS, origin.PORT), timeout_seconds)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection = tls.wrap_socket(plain, server_hostname=origin.NAME)
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: {origin.NAME}\r\n\r\n".encode())
    return connection


def _queued_boots(effort: Effort, quiet: TenantClient, noisy: TenantClient) -> Row:
    """The noisy tenant creates and at once deletes five sandboxes, of one size or of new sizes.

    The quiet tenant then creates a sandbox of a new size, which needs a boot.
    """
    new_sizes = count(UNPOOLED_MIB - 2, -2)

    def sample(noisy_size: Callable[[], int]) -> Samples:
        samples = Samples()
        for _ in range(effort.of(3, quick=1)):
            with ThreadPoolExecutor(2 * _QUEUED_BOOTS) as threads:
                for _ in range(_QUEUED_BOOTS):
                    _abandon_create(noisy, noisy_size(), threads)
                samples.take(partial(quiet.time_create, memory_mib=next(new_sizes)))
        return samples

    baseline = sample(lambda: UNPOOLED_MIB)
    disturbed = sample(lambda: next(new_sizes))
    return judge(
        f"Create of a new size, after {_QUEUED_BOOTS} abandoned boots", baseline, disturbed
    )


def _abandon_create(tenant: TenantClient, memory_mib: int, threads: ThreadPoolExecutor) -> None:
    """Start a create, and delete the sandbox as soon as its host has the request."""
    body = {"memory_mib": memory_mib}
    create = threads.submit(
        tenant.request_allowing, "POST", "/v1/sandboxes", body, (404, 409, 429, 503)
    )
    while True:
        has_ended = create.done()
        time.sleep(0.3)
        if (listed := tenant.request("GET", "/v1/sandboxes")["items"]) or has_ended:
            break
    if has_ended:
        create.result()
    for sandbox in listed:
        tenant.request("DELETE", f"/v1/sandboxes/{sandbox['id']}")
