"""A create that misses the pools, and a fork."""

from contextlib import ExitStack
from functools import partial

from fireyard.bench.results import Row, Rows, figure
from fireyard.bench.target import Target
from fireyard.bench.timing import Probe, milliseconds, sample_interleaved

_REST_SECONDS = 0.2


def measure(target: Target) -> Rows:
    """Compare a pool miss and a fork with the VMM's own time to restore and snapshot."""
    children = target.effort.of(8, quick=2)

    def miss() -> float:
        seconds, sandbox_id = target.time_create("snapshot")
        target.http.timed("DELETE", f"/v1/sandboxes/{sandbox_id}")
        return seconds

    def fork() -> float:
        with target.create() as parent:
            path = f"/v1/sandboxes/{parent.id}/fork"
            seconds, forked = target.http.timed("POST", path, {"count": children})
        for child in forked["items"]:
            target.http.timed("DELETE", f"/v1/sandboxes/{child['id']}")
        return seconds

    def compare(
        name: str, samples: int, ours: Probe, baseline: str, theirs: Probe | None, at_most: float
    ) -> Row:
        own, others = sample_interleaved(
            target.effort.of(samples, quick=1), ours, theirs, rest_seconds=_REST_SECONDS
        )
        return Row(
            measure=name,
            value=milliseconds(own),
            unit="ms",
            baseline=figure(baseline, others, milliseconds),
            at_most=at_most,
            is_emulated=target.is_emulated,
        )

    with ExitStack() as stack:
        like = stack.enter_context(target.create())
        bare_miss = bare_fork = None
        if target.machine:
            bare = stack.enter_context(target.machine.bare_vms(like.id))
            bare_miss, bare_fork = bare.restore, partial(bare.fork, children)
        yield compare("Create on a pool miss", 21, miss, "bare restore", bare_miss, 1.5)
        yield compare(f"Fork into {children}", 7, fork, "bare snapshot + restores", bare_fork, 1.3)
