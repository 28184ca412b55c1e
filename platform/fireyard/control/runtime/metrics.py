"""The metrics that each replica exports about its own work.

A series that an alert reads is created at start-up, so that its first increase is visible.
"""

import collections
import time
from collections.abc import Awaitable, Callable

from prometheus_client import Counter, Gauge, Histogram
from pydantic import Field

from fireyard.model.fields import Model
from fireyard.model.objectives import SLOW_CREATE_SECONDS
from fireyard.serving import logs, tracing
from fireyard.serving.metrics import SECONDS_BUCKETS
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

# A guest's faults are 502 and 507, and are not the platform's.
_OUR_FAULTS = (500, 503)

_REQUESTS = Counter("fireyard_api_requests", "Users' requests, by outcome.", ["outcome"])
_BY_OUTCOME = {outcome: _REQUESTS.labels(outcome) for outcome in ("answered", "failed")}

CREATE_SECONDS = Histogram(
    "fireyard_create_seconds", "Time to create a sandbox.", ["source"], buckets=SECONDS_BUCKETS
)
CREATE_SECONDS.labels("pool")
CREATE_SECONDS.labels("snapshot")
CREATE_SECONDS.labels("failed")

_OPERATION_SECONDS = Histogram(
    "fireyard_operation_seconds",
    "Time of each attempt at a pause, suspend, resume, move and so on.",
    ["operation", "outcome"],
    buckets=SECONDS_BUCKETS,
)
DATABASE_UP = Gauge("fireyard_database_up", "Whether this replica last reached the database.")
CONTROLLER_FAILING = Gauge(
    "fireyard_controller_failing", "Whether the controller's last pass failed.", ["controller"]
)
DATA_PROCESSES = Gauge("fireyard_data_processes", "This replica's data processes.")

_TALLIED_OPERATIONS = 500  # A report must fit in one message.


class Tally(Model):
    """What a data process has measured. It serves no metrics, so the API process adds them."""

    requests: collections.Counter[str] = Field(default_factory=collections.Counter)
    operations: list[tuple[str, str, float]] = []


_tallies: list[Tally] = []
"""In a data process, the one tally that has yet to be reported."""
_added_requests = collections.Counter[str]()


def start_tally() -> None:
    """Keep measurements for `take_tally` from now on."""
    _tallies.append(Tally())


def take_tally() -> Tally:
    """Return the measurements since the last call."""
    start_tally()
    return _tallies.pop(0)


def add_tally(tally: Tally) -> None:
    """Add a data process's measurements to this process's metrics."""
    _added_requests.update(tally.requests)
    for outcome, count in tally.requests.items():
        _REQUESTS.labels(outcome).inc(count)
    for operation, outcome, seconds in tally.operations:
        _OPERATION_SECONDS.labels(operation, outcome).observe(seconds)


def is_our_fault(status: int) -> bool:
    """Return whether an HTTP status counts against the platform's availability objective."""
    return status in _OUR_FAULTS


def count_request(status: int) -> None:
    """Count a user's request as answered or failed."""
    outcome = "failed" if is_our_fault(status) else "answered"
    _BY_OUTCOME[outcome].inc()
    for tally in _tallies:
        tally.requests[outcome] += 1


def count_broken_stream(status: int) -> None:
    """Count a stream that began with 200, and that the platform then had to end with an error."""
    if is_our_fault(status):
        count_request(status)


def read_objective_totals() -> collections.Counter[str]:
    """Return this process's events of both objectives, and how many of the events were bad."""
    totals = collections.Counter[str]()
    for name, labels, value, *_ in (
        sample
        for metric in (_REQUESTS, CREATE_SECONDS)
        for family in metric.collect()
        for sample in family.samples
    ):
        if name == "fireyard_api_requests_total":
            own = int(value) - _added_requests[labels["outcome"]]
            totals["requests"] += own
            totals["failed_requests"] += own * (labels["outcome"] == "failed")
        elif name == "fireyard_create_seconds_count":
            totals["creates"] += int(value)
            totals["slow_creates"] += int(value)
        elif float(labels.get("le", 0)) == SLOW_CREATE_SECONDS and labels["source"] != "failed":
            totals["slow_creates"] -= int(value)
    return totals


async def observed(
    sandbox: SandboxRow, work: Callable[[SandboxRow], Awaitable[SandboxRow | None]]
) -> SandboxRow | None:
    """Run a sandbox's operation with a duration metric, a trace span and log labels."""
    operation, outcome, started = sandbox.operation or "none", "failed", time.monotonic()
    logs.bind(sandbox_id=sandbox.id)
    try:
        with tracing.span(operation, sandbox_id=sandbox.id, host=sandbox.host):
            done = await work(sandbox)
        outcome = "done"
        return done
    finally:
        seconds = time.monotonic() - started
        _OPERATION_SECONDS.labels(operation, outcome).observe(seconds)
        for tally in _tallies:
            if len(tally.operations) < _TALLIED_OPERATIONS:
                tally.operations.append((operation, outcome, seconds))
