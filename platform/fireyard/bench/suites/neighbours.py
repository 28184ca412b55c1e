"""How much one guest that saturates its CPU or its disk slows another on the same host."""

import time

from fireyard import Sandbox
from fireyard.bench.results import NotMeasurableError, Row, Rows, figure
from fireyard.bench.target import Target, run_or_fail
from fireyard.bench.timing import milliseconds, sample_interleaved, seconds_of
from fireyard.system.programs import HostError

_WRITE = "dd if=/dev/zero of=written bs=1M oflag=direct conv=fsync status=none count="
_WORK_AND_NOISE = {
    "CPU": (
        "for ((n = 0; n < 5000; n++)); do :; done",
        "for _ in 1 2 3 4 5 6 7 8; do (while :; do :; done) & done; wait",
    ),
    "Disk": (f"{_WRITE}32", f"while {_WRITE}256; do :; done"),
}
_SETTLING_SECONDS = 1


def measure(target: Target) -> Rows:
    """Time CPU work and disk work in one sandbox, with and without a busy neighbour."""
    with target.create() as quiet, target.create() as noisy:
        if quiet.info.host != noisy.info.host:
            raise NotMeasurableError("Two sandboxes in a row were placed on different hosts.")
        for resource in _WORK_AND_NOISE:
            yield _slowdown(target, quiet, noisy, resource)


def _slowdown(target: Target, quiet: Sandbox, noisy: Sandbox, resource: str) -> Row:
    work, noise = _WORK_AND_NOISE[resource]

    def alone() -> float:
        return seconds_of(lambda: run_or_fail(quiet, work))

    def beside() -> float:
        command = noisy.start(noise)
        time.sleep(_SETTLING_SECONDS)
        seconds = alone()
        command.kill()
        if (ending := command.wait()).exit_code < 128:
            raise HostError(f"The noisy command exited early: {ending.stderr[-500:]}")
        return seconds

    alone()
    disturbed, undisturbed = sample_interleaved(
        target.effort.of(7, quick=1), beside, alone, rest_seconds=0.5
    )
    return Row(
        measure=f"{resource} work, beside a guest that saturates it",
        value=milliseconds(disturbed),
        unit="ms",
        baseline=figure("alone", undisturbed, milliseconds),
        is_emulated=target.is_emulated,
    )
