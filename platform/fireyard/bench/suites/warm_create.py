"""A create that its pool can serve, and the first command after it."""

from contextlib import nullcontext
from functools import partial

from fireyard.bench.results import Row, Rows, figure
from fireyard.bench.target import POOLED_MIB, Target
from fireyard.bench.timing import Probe, milliseconds, sample_interleaved

_POOL_SIZE = 8
_COMMAND = "echo hello"


def measure(target: Target) -> Rows:
    """Time a warm create alone, and then up to a command's first output."""
    with target.machine.container() if target.machine else nullcontext() as container:
        yield from _create_alone(target, container)
    yield _until_first_output(target)


def _create_alone(target: Target, container: Probe | None) -> Rows:
    size = target.effort.of(_POOL_SIZE, quick=2)
    rounds = []
    with target.pool(size) as wait_until_full:
        for _ in range(target.effort.of(13, quick=2)):
            wait_until_full()
            rounds.append(sample_interleaved(size, lambda: _claim(target)[0], container))
            target.delete_all()
    # In the first round, control is still preparing its statements.
    ours, theirs = ([s for r in rounds[1:] for s in r[kind]] for kind in range(2))
    for rank in (50, 90):
        yield Row(
            measure=f"Warm create, p{rank}",
            value=milliseconds(ours, rank),
            unit="ms",
            baseline=figure("runc run", theirs, partial(milliseconds, rank=rank)),
            at_most=0.25,
        )


def _until_first_output(target: Target) -> Row:
    """Both sides claim a VM, so the pool refills during both commands."""
    with target.pool(1) as wait_until_full, target.create() as running:

        def claim_and_run(sandbox_id: str | None) -> float:
            wait_until_full()
            seconds, claimed = _claim(target)
            seconds += target.time_first_output(sandbox_id or claimed, _COMMAND)
            target.http.timed("DELETE", f"/v1/sandboxes/{claimed}")
            return seconds

        target.time_first_output(running.id, _COMMAND)
        ours, theirs = sample_interleaved(
            target.effort.of(15, quick=1),
            partial(claim_and_run, None),
            partial(claim_and_run, running.id),
        )
    return Row(
        measure="Warm create, then first output",
        value=milliseconds(ours),
        unit="ms",
        baseline=figure("claim + running sandbox", theirs, milliseconds),
        at_most=1.3,
        is_emulated=target.is_emulated,
    )


def _claim(target: Target) -> tuple[float, str]:
    return target.time_create("pool", memory_mib=POOLED_MIB)
