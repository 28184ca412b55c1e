"""The metrics that each replica exports about its own work.

A series that an alert reads is created at start-up, so that its first increase is visible.
"""

import collections
import time
from collections.abc import Awaitable, Callable

from prometheus_client import Counter, Gauge, Histogram

from fireyard.model.objectives import SLOW_CREATE_SECONDS
from fireyard.serving import logs, tracing
from fireyard.serving.metrics import SECONDS_BUCKETS
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

# A guest's faults are 502 and 507, and are not the platform's.
_OUR_FAULTS = (500, 503)

_REQUESTS = Counter("fireyard_api_requests", "Users' requests, by outcome.", ["outcome"])
_ANSWERED, _FAILED = _REQUESTS.labels("answered"), _REQUESTS.labels("failed")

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


def is_our_fault(status: int) -> bool:
    """Return whether an HTTP status counts against the platform's availability objective."""
    return status in _OUR_FAULTS


def count_request(status: int) -> None:
    """Count a user's request as answered or failed."""
    (_FAILED if is_our_fault(status) else _ANSWERED).inc()


def count_broken_stream(status: int) -> None:
    """Count a stream that began with 200, and that the platform then had to end with an error."""
    if is_our_fault(status):
        _FAILED.inc()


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
            totals["requests"] += int(value)
            totals["failed_requests"] += int(value) * (labels["outcome"] == "failed")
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
        _OPERATION_SECONDS.labels(operation, outcome).observe(time.monotonic() - started)
