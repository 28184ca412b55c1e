"""One real control process and PostgreSQL, under a large simulated fleet and under a small one."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain

from fireyard.bench.create_rates import sustained_creates
from fireyard.bench.results import Row, Rows, figure
from fireyard.bench.simulated_platform import SimulatedPlatform, open_simulated_platform
from fireyard.bench.target import POOLED_MIB, Effort, Target
from fireyard.bench.timing import milliseconds, sample_interleaved

_SANDBOXES_PER_HOST = 200
_SPARE_PLACES = 50


def measure(target: Target) -> Rows:
    """Compare latency between the two fleets, then measure idle load and create throughput."""
    machine, effort = target.require_machine(), target.effort
    open_fleet = partial(open_simulated_platform, machine, effort)
    hosts = effort.of(500, quick=10)
    with open_fleet(hosts, _SANDBOXES_PER_HOST, _SPARE_PLACES) as large:
        with open_fleet(1, 100, _SPARE_PLACES) as small:
            taken = _latencies(effort, large.target, small.target)
        for name, (ours, theirs) in taken.items():
            yield Row(
                measure=f"{name}, with {hosts * _SANDBOXES_PER_HOST:,} sandboxes on {hosts} hosts",
                value=milliseconds(ours),
                unit="ms",
                baseline=figure("100 on 1", theirs, milliseconds),
                at_most=1.3,
            )
        yield from _idle_load(large, effort.of(30, quick=2))
        yield from sustained_creates(large)


def _latencies(effort: Effort, *targets: Target) -> dict[str, list[list[float]]]:
    """Return each target's samples, for each kind of request."""
    size = _SPARE_PLACES // 3
    made: list[tuple[Target, str]] = []

    def create(target: Target, source: str, **changes: int) -> float:
        seconds, sandbox_id = target.time_create(source, **changes)
        made.append((target, sandbox_id))
        return seconds

    kinds: dict[str, Callable[[Target], float]] = {
        "Warm create": lambda target: create(target, "pool", memory_mib=POOLED_MIB),
        "Create on a miss": lambda target: create(target, "snapshot"),
        "List of 100": lambda target: target.http.timed("GET", "/v1/sandboxes?limit=100")[0],
    }
    taken: dict[str, list[list[float]]] = {name: [[] for _ in targets] for name in kinds}
    probes = [partial(kind, target) for kind in kinds.values() for target in targets]
    with ExitStack() as stack:
        pools = [stack.enter_context(target.pool(size)) for target in targets]
        for _ in range(effort.of(8, quick=1)):
            for wait_until_full in pools:
                wait_until_full()
            for own, more in zip(
                chain(*taken.values()), sample_interleaved(size, *probes), strict=True
            ):
                own += more
            while made:
                target, sandbox_id = made.pop()
                target.http.timed("DELETE", f"/v1/sandboxes/{sandbox_id}")
    return taken


def _idle_load(fleet: SimulatedPlatform, seconds: float) -> Rows:
    with fleet.cpu_meter() as spent:
        time.sleep(seconds)
    for program, cpu_seconds in spent.items():
        name = f"Idle load of {program} with that fleet"
        yield Row(measure=name, value=cpu_seconds / seconds, unit="CPUs", needs_baseline=False)
