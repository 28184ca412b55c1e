"""Create, run, fork and delete in a loop, so that any leak shows as growth."""

import shutil
import time
from typing import TYPE_CHECKING

from fireyard.bench.results import Figure, Row, Rows
from fireyard.bench.target import Target, run_or_fail
from fireyard.model import limits
from fireyard.system.programs import run

if TYPE_CHECKING:
    from fireyard.bench.machine import LocalMachine

_WARMING_SHARE = 0.25
_CLEANUP_SECONDS = 45


def measure(target: Target) -> Rows:
    """Compare memory, descriptors and disk use after a warm-up and at the end."""
    minutes, machine = target.effort.soak_minutes, target.machine
    cleanup_seconds = target.effort.of(_CLEANUP_SECONDS, quick=1)
    cycles = _cycle_for(target, 60 * minutes * _WARMING_SHARE)
    before = _levels(machine, cleanup_seconds) if machine else {}
    cycles += _cycle_for(target, 60 * minutes * (1 - _WARMING_SHARE))
    yield Row(
        measure=f"Soak of {minutes:g} minutes",
        value=cycles,
        unit="cycles",
        needs_baseline=False,
        is_emulated=target.is_emulated,
    )
    for (name, unit), value in (_levels(machine, cleanup_seconds) if machine else {}).items():
        baseline = Figure(name="after its first quarter", value=before[name, unit])
        yield Row(
            measure=f"{name} after it", value=value, unit=unit, baseline=baseline, at_most=1.1
        )


def _cycle_for(target: Target, seconds: float) -> int:
    deadline, cycles = time.monotonic() + seconds, 0
    while not cycles or time.monotonic() < deadline:
        with target.create() as parent:
            run_or_fail(parent, "head -c 1000000 /dev/urandom >random")
            with parent.fork()[0] as child:
                run_or_fail(child, "test -s random")
        cycles += 1
    return cycles


def _levels(machine: "LocalMachine", cleanup_seconds: float) -> dict[tuple[str, str], float]:
    """Measure resource use, after waiting for workers and btrfs to free deleted data."""
    time.sleep(cleanup_seconds)
    run("btrfs", "filesystem", "sync", machine.data.volume)
    programs = machine.footprint_of_components()
    objects = (path.stat().st_size for path in machine.data.objects.rglob("*") if path.is_file())
    disk_bytes = shutil.disk_usage(machine.data.volume).used + sum(objects)
    return {
        ("Memory of control, workers and gateways", "MiB"): programs.pss_mib,
        ("Their descriptors", "open"): programs.descriptors,
        ("Volume and object store", "MiB"): disk_bytes / limits.MIB,
    }
