"""The CLI's start-up, and the memory of a sandbox that does nothing."""

import sys
from statistics import mean

from fireyard.bench.results import Row, Rows
from fireyard.bench.target import MEMORY_MIB, Target, run_or_fail
from fireyard.bench.timing import milliseconds, sample_interleaved, seconds_of
from fireyard.system.programs import run


def measure(target: Target) -> Rows:
    """Time `fireyard --help`, then measure the mean memory of idle sandboxes."""
    (starts,) = sample_interleaved(
        target.effort.of(21, quick=1),
        lambda: seconds_of(lambda: run(sys.executable, "-P", "-m", "fireyard", "--help")),
    )
    yield Row(
        measure="`fireyard --help`",
        value=milliseconds(starts),
        unit="ms",
        at_most=200,
        needs_baseline=False,
    )
    machine = target.require_machine()
    boxes = [target.create() for _ in range(target.effort.of(16, quick=2))]
    for box in boxes:
        run_or_fail(box, "true")
    yield Row(
        measure=f"PSS of each of {len(boxes)} idle sandboxes of {MEMORY_MIB} MiB",
        value=mean(machine.footprint_of_sandbox(box.id).pss_mib for box in boxes),
        unit="MiB",
        needs_baseline=False,
        is_emulated=target.is_emulated,
    )
