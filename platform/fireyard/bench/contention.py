"""Measure a quiet tenant under an abusive load, and under an equal, harmless load."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from fireyard.bench.plain_http import Body, PlainHttp, StatusError
from fireyard.bench.results import Figure, Row
from fireyard.bench.timing import Probe, milliseconds
from fireyard.system.programs import HostError

SLOWDOWN_TARGET = 3
QUIET_TIMEOUT_SECONDS = 30

Load = AbstractContextManager[object]
"""The load runs for as long as the block does."""


@dataclass(frozen=True)
class TenantClient:
    """An organisation's API client. Threads may share it: each request has its own connection."""

    url: str
    api_key: str
    timeout_seconds: float = 660

    def request(self, method: str, path: str, body: Body = None) -> Any:
        """Return the reply's JSON. Raises unless the request succeeds."""
        return self.timed(method, path, body)[1]

    def timed(self, method: str, path: str, body: Body = None) -> tuple[float, Any]:
        """Return the seconds that a request took, and the reply's JSON."""
        with closing(PlainHttp(self.url, self.api_key, self.timeout_seconds)) as http:
            return http.timed(method, path, body)

    def request_allowing(
        self, method: str, path: str, body: Body, statuses: Collection[int]
    ) -> None:
        """Make a request that may fail with one of `statuses`. Other errors are raised."""
        try:
            self.request(method, path, body)
        except StatusError as error:
            if error.status not in statuses:
                raise

    def create(self, **fields: object) -> str:
        """Create a sandbox, and return its id."""
        return str(self.request("POST", "/v1/sandboxes", fields)["id"])

    def is_alive(self, sandbox_id: str) -> bool:
        """Return whether the sandbox exists and has not been deleted."""
        try:
            return bool(self.request("GET", f"/v1/sandboxes/{sandbox_id}")["state"] != "deleted")
        except StatusError as error:
            if error.status != 404:
                raise
            return False

    def time_create(self, **fields: object) -> float:
        """Create a sandbox and delete it. Returns the seconds that the create took."""
        seconds, made = self.timed("POST", "/v1/sandboxes", fields)
        self.request("DELETE", f"/v1/sandboxes/{made['id']}")
        return seconds

    def add_tenant(self, name: str, timeout_seconds: float = 660, **quota: int) -> "TenantClient":
        """Create an organisation. This tenant must be the operator."""
        self.request("POST", "/v1/organisations", {"name": name, **quota})
        key = self.request("POST", "/v1/keys", {"name": name, "organisation": name})["key"]
        return TenantClient(self.url, key, timeout_seconds)


@dataclass
class Samples:
    """The quiet tenant's times. A failed request is timed until it failed."""

    seconds: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def take(self, probe: Probe) -> None:
        """Run the probe once, and record its time and any failure."""
        started = time.perf_counter()
        try:
            self.seconds.append(probe())
        except (HostError, OSError) as error:
            self.seconds.append(time.perf_counter() - started)
            self.failures.append(str(error))


def sample_steadily(probe: Probe, count: int, interval_seconds: float) -> Samples:
    """Start probes on a schedule. Back to back, a long freeze would be only one slow sample."""
    samples, started = Samples(), time.monotonic()
    with ThreadPoolExecutor(count) as threads:
        probes = []
        for number in range(count):
            time.sleep(max(0, started + number * interval_seconds - time.monotonic()))
            probes.append(threads.submit(samples.take, probe))
        for finished in probes:
            finished.result()
    return samples


@contextmanager
def repeating(works: Sequence[Callable[[], object]], interval_seconds: float) -> Iterator[None]:
    """For the block, start each of `works` once in each interval, on a thread of its own."""
    has_ended = threading.Event()

    def repeat(work: Callable[[], object]) -> None:
        while True:
            next_at = time.monotonic() + interval_seconds
            work()
            if has_ended.wait(next_at - time.monotonic()):
                return

    with ThreadPoolExecutor(len(works)) as threads:
        running = [threads.submit(repeat, work) for work in works]
        try:
            yield
        finally:
            has_ended.set()
        for finished in running:
            finished.result()


def compare(measure: str, sample: Callable[[], Samples], harmless: Load, abuse: Load) -> Row:
    """Sample under each load. The harmless load is first, because an abuse can leave a backlog."""
    with harmless:
        baseline = sample()
    with abuse:
        disturbed = sample()
    return judge(measure, baseline, disturbed)


def judge(measure: str, baseline: Samples, disturbed: Samples) -> Row:
    """Return the row that compares the two p95 figures. Any failed request makes it a miss."""
    return Row(
        measure=f"{measure}, p95",
        value=milliseconds(disturbed.seconds, 95),
        unit="ms",
        baseline=Figure(name="harmless load", value=milliseconds(baseline.seconds, 95)),
        at_most=SLOWDOWN_TARGET,
        failures=len(baseline.failures) + len(disturbed.failures),
    )
