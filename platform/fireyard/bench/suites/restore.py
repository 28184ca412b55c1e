"""A create that misses the pools, and a fork."""

from contextlib import ExitStack
from functools import partial

from fireyard.bench.results import Row, Rows, figure
from fireyard.bench.target import Target
from fireyard.bench.timing import in_turn, milliseconds

_REST_SECONDS = 0.2


def measure(target: Target) -> Rows:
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

    with ExitStack() as stack:
        like = stack.enter_context(target.create())
        bare = stack.enter_context(target.machine.bare_vms(like.id)) if target.machine else None
        for name, samples, ours, baseline, theirs, most in (
            (
                "Create on a pool miss",
                21,
                miss,
                "bare restore",
                bare.restore if bare else None,
                1.5,
            ),
            (
                *(f"Fork into {children}", 7, fork),
                *("bare snapshot + restores", partial(bare.fork, children) if bare else None, 1.3),
            ),
        ):
            own, others = in_turn(
                target.effort.of(samples, quick=1), ours, theirs, rest_seconds=_REST_SECONDS
            )
            yield Row(
                measure=name,
                value=milliseconds(own),
                unit="ms",
                baseline=figure(baseline, others, milliseconds),
                at_most=most,
                is_emulated=target.is_emulated,
            )
