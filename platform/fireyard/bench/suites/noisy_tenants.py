"""A quiet tenant's latency while another tenant abuses the API. The hosts are simulated.

Each scenario has a control process and a PostgreSQL of its own.
"""

import asyncio
import hashlib
import json
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from fireyard.bench.contention import (
    QUIET_TIMEOUT_SECONDS,
    Load,
    TenantClient,
    compare,
    repeating,
    sample_steadily,
)
from fireyard.bench.processes import footprint_of
from fireyard.bench.results import Row, Rows
from fireyard.bench.simulated_platform import SimulatedPlatform, open_simulated_platform
from fireyard.bench.target import MEMORY_MIB, Effort, Target
from fireyard.bench.timing import Probe
from fireyard.local.postgres import Postgres
from fireyard.model import limits
from fireyard.store.database import open_database
from fireyard.system.programs import HostError

_PLACES_PER_HOST = 200
_HELD_BODIES = 300
_HEADER_BYTES = 64 * limits.MIB
_ENDING_LIFETIMES = 3000
# A stack gives control 2 GiB, which several tenants must be able to share.
_MEMORY_TARGET_MIB = 384


@dataclass(frozen=True)
class _Stage:
    """One scenario's platform."""

    platform: SimulatedPlatform
    effort: Effort
    operator: TenantClient
    quiet: TenantClient

    def compare(
        self, measure: str, harmless: Load, abuse: Load, probe: Probe | None = None, rate: int = 5
    ) -> Row:
        """Compare the loads. By default the quiet tenant creates sandboxes, `rate` a second."""
        probe = probe or partial(self.quiet.time_create, memory_mib=MEMORY_MIB)
        for _ in range(3):
            probe()  # The first requests fill caches and open connections.
        count = rate * self.effort.of(20, quick=3)
        return compare(measure, partial(sample_steadily, probe, count, 1 / rate), harmless, abuse)

    def compare_with_memory(self, abuse_name: str, harmless: Load, abuse: Load) -> Rows:
        """Compare creates, and also report how far the abuse raised control's memory."""
        control, sizes = [self.platform.pid_of("control")], list[float]()

        @contextmanager
        def watched() -> Iterator[None]:
            with repeating([lambda: sizes.append(footprint_of(control).pss_mib)], 0.5), abuse:
                yield

        before = footprint_of(control).pss_mib
        yield self.compare(f"Create, beside {abuse_name}", harmless, watched())
        yield Row(
            measure=f"Growth of control's memory, with {abuse_name}",
            value=max(sizes) - before,
            unit="MiB",
            at_most=_MEMORY_TARGET_MIB,
            needs_baseline=False,
        )


def measure(target: Target) -> Rows:
    """Run each abuse scenario on a new platform, and compare it with a harmless load."""
    for scenario, hosts, sandboxes_each, spare_places in _SCENARIOS:
        with open_simulated_platform(
            target.require_machine(), target.effort, hosts, sandboxes_each, spare_places
        ) as platform:
            operator = TenantClient(platform.connection.url, platform.connection.api_key)
            quiet = operator.add_tenant("quiet", QUIET_TIMEOUT_SECONDS)
            yield from scenario(_Stage(platform, target.effort, operator, quiet))


def _dockerfile(stage: _Stage) -> Rows:
    """Both Dockerfiles have 254 kB and end in a syntax error, so neither starts a build."""
    noisy, lines = stage.operator.add_tenant("noisy", QUIET_TIMEOUT_SECONDS), 63_500

    def post(dockerfile: str) -> None:
        body = {"name": "noise", "dockerfile": dockerfile}
        with suppress(TimeoutError):  # If control is frozen, the quiet tenant's figure shows it.
            noisy.request_allowing("POST", "/v1/builds", body, (400, 429))

    def posting(middle: str) -> Load:
        return repeating([partial(post, f"FROM base\n{middle}\nENV a\n")], 1)

    harmless, abuse = posting("# a\n" * lines), posting("ENV b " + "a \\\n" * lines + "a")
    yield stage.compare("Create, beside a pathological Dockerfile", harmless, abuse)


def _waiting_resumes(stage: _Stage) -> Rows:
    """Two sandboxes each need a whole host, and each host holds one small sandbox."""
    noisy = stage.operator.add_tenant("noisy", max_sandboxes=1)
    hosts = list(stage.platform.target.client.list_hosts())
    large, small = [], []
    for host in hosts:
        large.append(noisy.create(memory_mib=host.max_sandboxes * MEMORY_MIB))
        noisy.request("POST", f"/v1/sandboxes/{large[-1]}/suspend", {})
    for host in hosts:
        stage.operator.request("POST", f"/v1/hosts/{host.name}/cordon")
        small.append(stage.operator.create(memory_mib=MEMORY_MIB))
        stage.operator.request("POST", f"/v1/hosts/{host.name}/uncordon")

    def resume_without_room(path: str) -> None:
        noisy.request_allowing("POST", f"{path}/resume", {}, (429, 503))
        if noisy.request("GET", path)["state"] == "running":
            raise HostError("A sandbox that should not have fitted was resumed.")

    def resume_running(path: str) -> None:
        stage.operator.request("POST", f"{path}/resume", {})
        stage.operator.request("GET", path)

    def resuming(resume: Callable[[str], None], ids: list[str]) -> Load:
        return repeating([partial(resume, f"/v1/sandboxes/{each}") for each in ids], 1)

    harmless, abuse = resuming(resume_running, small), resuming(resume_without_room, large)
    yield stage.compare("Create, beside resumes that cannot fit", harmless, abuse)


def _held_bodies(stage: _Stage) -> Rows:
    """Bodies of 1 MiB, with a key and with none, are sent whole or stop one byte short."""
    noisy = stage.operator.add_tenant("noisy")
    body = json.dumps({"template": "absent"}).encode().ljust(limits.BODY_BYTES)
    count = stage.effort.of(_HELD_BODIES, quick=30)

    @contextmanager
    def sending(length: int) -> Iterator[None]:
        requests = [
            _head("POST /v1/sandboxes", key, len(body)) + body[:length]
            for key in (noisy.api_key, "none")
        ]
        with ExitStack() as connections:
            remaining = requests * count

            def send_more() -> None:
                if remaining:
                    _send(connections.enter_context(_connect(noisy)), remaining.pop())

            with repeating([send_more] * 4, 0.1):
                yield

    harmless, abuse = sending(len(body)), sending(len(body) - 1)
    yield from stage.compare_with_memory(f"{2 * count} held bodies", harmless, abuse)


def _huge_headers(stage: _Stage) -> Rows:
    """The same 64 MiB are sent with no key, as a body that is refused or as one header."""
    filler = b"a" * _HEADER_BYTES

    def sending(request: bytes) -> Load:
        def send() -> None:
            with _connect(stage.operator) as connection, suppress(ConnectionError, TimeoutError):
                _send(connection, request)
                connection.recv(1)

        return repeating([send] * 8, 10)

    harmless = sending(_head("POST /v1/sandboxes", "none", len(filler)) + filler)
    abuse = sending(_head("POST /v1/sandboxes", filler.decode(), 0))
    yield from stage.compare_with_memory("headers of 64 MiB", harmless, abuse)


def _large_lists(stage: _Stage) -> Rows:
    """Eight clients list 1,000 sandboxes. The replies are equal, because a list omits `env`."""

    def listing(name: str, env: dict[str, str]) -> Load:
        tenant, count = stage.operator.add_tenant(name), stage.effort.of(1000, quick=50)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: tenant.create(memory_mib=MEMORY_MIB, env=env), range(count)))
        fetch = partial(
            tenant.request_allowing, "GET", f"/v1/sandboxes?limit={count}", None, (429,)
        )
        return repeating([fetch] * 8, 5)

    harmless = listing("plain", {})
    abuse = listing("noisy", {"FILLER": secrets.token_hex(50 * limits.KIB)})
    yield from stage.compare_with_memory("lists of sandboxes with 100 KiB of env", harmless, abuse)


def _slow_uploads(stage: _Stage) -> Rows:
    """Two tenants have three uploaders each, which send one byte a second."""
    noisy = [stage.operator.add_tenant(name) for name in ("first", "second")] * 3

    def new_upload(size: int) -> tuple[str, str, bytes]:
        content = secrets.token_bytes(size)
        return "PUT", f"/v1/uploads/{hashlib.sha256(content).hexdigest()}", content

    def upload_one_byte(tenant: TenantClient) -> None:
        tenant.request_allowing(*new_upload(1), (429,))

    def probe() -> float:
        return stage.quiet.timed(*new_upload(limits.KIB))[0]

    @contextmanager
    def trickling() -> Iterator[None]:
        with ExitStack() as stack:
            connections = [stack.enter_context(_connect(tenant)) for tenant in noisy]
            for connection, tenant in zip(connections, noisy, strict=True):
                _send(connection, _head(f"PUT /v1/uploads/{'0' * 64}", tenant.api_key, limits.MIB))
            with repeating([partial(_send, connection, b"a") for connection in connections], 1):
                time.sleep(
                    2
                )  # Otherwise the quiet tenant's first upload could displace a slow one.
                yield

    harmless = repeating([partial(upload_one_byte, tenant) for tenant in noisy], 1)
    yield stage.compare("Upload, beside six slow uploads", harmless, trickling(), probe)


def _ending_lifetimes(stage: _Stage) -> Rows:
    """One half of the operator's sandboxes is deleted by request, and the other half expires."""
    ids = [info.id for info in stage.platform.target.client.list_sandboxes()]
    count = stage.effort.of(_ENDING_LIFETIMES, quick=200)

    @contextmanager
    def deleting() -> Iterator[None]:
        with ThreadPoolExecutor(4) as threads:
            paths = [f"/v1/sandboxes/{each}" for each in ids[:count]]
            deleted = threads.map(partial(stage.operator.request, "DELETE"), paths)
            yield
            list(deleted)

    async def end_lifetimes() -> None:
        async with open_database(Postgres(stage.platform.data).url) as database:
            query = "UPDATE sandboxes SET expires_at = now() WHERE id = ANY(:ids)"
            await database.value(query, ids=ids[-count:])

    @contextmanager
    def expiring() -> Iterator[None]:
        asyncio.run(end_lifetimes())
        yield

    def expiry_delay() -> float:
        sandbox_id = stage.quiet.create(memory_mib=MEMORY_MIB, lifetime=1)
        due_at = time.monotonic() + 1
        time.sleep(1)
        while stage.quiet.is_alive(sandbox_id):
            if time.monotonic() > due_at + QUIET_TIMEOUT_SECONDS:
                raise HostError(f"A sandbox outlived its lifetime by {QUIET_TIMEOUT_SECONDS} s.")
            time.sleep(0.2)
        return time.monotonic() - due_at

    measure = f"Delay of an expiry, beside {count:,} lifetimes that end together"
    yield stage.compare(measure, deleting(), expiring(), expiry_delay, rate=2)


def _connect(tenant: TenantClient) -> socket.socket:
    address = urlsplit(tenant.url)
    return socket.create_connection((address.hostname, address.port or 80), QUIET_TIMEOUT_SECONDS)


def _head(request: str, api_key: str, length: int) -> bytes:
    return (
        f"{request} HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {api_key}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
    ).encode()


def _send(connection: socket.socket, data: bytes) -> None:
    """Send as much as control will take. It may close an abusive connection or stop reading."""
    with suppress(ConnectionError, TimeoutError):
        connection.sendall(data)


_SCENARIOS: list[tuple[Callable[[_Stage], Rows], int, int, int]] = [
    # The scenario, the number of hosts, the sandboxes on each, and the free places on each.
    (_dockerfile, 2, 0, _PLACES_PER_HOST),
    (_waiting_resumes, 2, 0, 64),
    (_held_bodies, 2, 0, _PLACES_PER_HOST),
    (_huge_headers, 2, 0, _PLACES_PER_HOST),
    (_large_lists, 12, 0, _PLACES_PER_HOST),
    (_slow_uploads, 2, 0, _PLACES_PER_HOST),
    (_ending_lifetimes, 2 * _ENDING_LIFETIMES // _PLACES_PER_HOST, _PLACES_PER_HOST, 10),
]
