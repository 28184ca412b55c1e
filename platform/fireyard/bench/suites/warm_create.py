"""A create that its pool can serve, and the first command after it."""

import time
from contextlib import ExitStack
from functools import partial

from fireyard.bench.results import Row, Rows, figure
from fireyard.bench.target import POOLED_DISK_MIB, Target
from fireyard.bench.timing import Probe, milliseconds, sample_interleaved
from fireyard.system.programs import HostError

_POOL_SIZE = 8
_COMMAND = "echo hello"


def measure(target: Target) -> Rows:
    """Time a warm create alone, and then up to a command's first output."""
    with ExitStack() as stack:
        container = route = None
        if target.machine:
            container = stack.enter_context(target.machine.container())
            route = stack.enter_context(target.machine.bare_route())
        yield from _create_alone(target, container, route)
        yield _until_first_output(target, route)


def _create_alone(target: Target, container: Probe | None, route: Probe | None) -> Rows:
    size = target.effort.of(_POOL_SIZE, quick=2)
    rounds = []
    with target.pool(size) as wait_until_full:
        for _ in range(target.effort.of(13, quick=2)):
            wait_until_full()
            rounds.append(sample_interleaved(size, lambda: _claim(target)[0], route, container))
            target.delete_all()
    # In the first round, control is still preparing its statements.
    ours, routes, containers = ([s for r in rounds[1:] for s in r[kind]] for kind in range(3))
    for name, theirs, most in (("runc run", containers, 0.25), ("bare route", routes, 2)):
        for rank in (50, 90):
            yield Row(
                measure=f"Warm create, p{rank}",
                value=milliseconds(ours, rank),
                unit="ms",
                baseline=figure(name, theirs, partial(milliseconds, rank=rank)),
                at_most=most,
            )


def _until_first_output(target: Target, route: Probe | None) -> Row:
    with ExitStack() as stack:
        wait_until_full = stack.enter_context(target.pool(1))
        agent = None
        if target.machine:
            like = stack.enter_context(target.create())
            agent = stack.enter_context(
                stack.enter_context(target.machine.bare_vms(like.id)).agent()
            )
            agent.first_output(_COMMAND)

        def through_the_api() -> float:
            started = time.perf_counter()
            path = f"/v1/sandboxes/{_claim(target)[1]}"
            events = target.http.open(
                "POST", f"{path}/commands", {"command": _COMMAND}, Accept="text/event-stream"
            )
            has_output = any(line.startswith(b"event: stdout") for line in events)
            seconds = time.perf_counter() - started
            events.read()
            target.http.timed("DELETE", path)
            if not has_output:
                raise HostError(f"`{_COMMAND}` wrote nothing.")
            wait_until_full()
            return seconds

        def straight() -> float:
            assert agent
            assert route
            return agent.first_output(_COMMAND) + route()

        wait_until_full()
        ours, theirs = sample_interleaved(
            target.effort.of(15, quick=1),
            through_the_api,
            straight if agent else None,
            rest_seconds=0.2,
        )
    return Row(
        measure="Warm create, then first output",
        value=milliseconds(ours),
        unit="ms",
        baseline=figure("idle agent + bare route", theirs, milliseconds),
        at_most=1.3,
        is_emulated=target.is_emulated,
    )


def _claim(target: Target) -> tuple[float, str]:
    return target.time_create("pool", disk_mib=POOLED_DISK_MIB)
