"""What a suspend stores, and how its time depends on memory that was never touched."""

from functools import partial

from fireyard.bench.results import Figure, Row, Rows, figure
from fireyard.bench.target import MEMORY_MIB, Target, run_or_fail
from fireyard.bench.timing import milliseconds, sample_interleaved

_LARGE_MIB = 2048


def measure(target: Target) -> Rows:
    """Measure the bytes that a suspend stores, and compare a large sandbox with a small one."""
    written_mb = target.effort.of(50, quick=5)
    writing = f"head -c {written_mb}000000 /dev/urandom >random"
    yield Row(
        measure=f"Stored by a suspend, after writing {written_mb} MB",
        value=(_stored_bytes(target, writing) - _stored_bytes(target, "true")) / 1e6,
        unit="MB",
        baseline=Figure(name="written", value=written_mb),
        at_most=2.2,
    )
    probes = (partial(_suspend, target, mib) for mib in (_LARGE_MIB, MEMORY_MIB))
    large, small = sample_interleaved(target.effort.of(9, quick=1), *probes)
    yield Row(
        measure=f"Suspend with {_LARGE_MIB} MiB",
        value=milliseconds(large),
        unit="ms",
        baseline=figure(f"with {MEMORY_MIB} MiB", small, milliseconds),
        at_most=1.5,
        is_emulated=target.is_emulated,
    )


def _stored_bytes(target: Target, command: str) -> int:
    """Return a suspend's size. A checkpoint of a suspended sandbox reuses that snapshot."""
    with target.create() as box:
        run_or_fail(box, command)
        box.suspend()
        checkpoint = box.checkpoint()
        target.client.delete_checkpoint(checkpoint.id)
    return checkpoint.stored_bytes


def _suspend(target: Target, memory_mib: int) -> float:
    with target.create(memory_mib=memory_mib) as box:
        run_or_fail(box, "head -c 5000000 /dev/urandom >random")
        return target.http.timed("POST", f"/v1/sandboxes/{box.id}/suspend")[0]
