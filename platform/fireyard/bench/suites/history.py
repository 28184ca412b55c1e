"""What history costs a run, and how quickly its steps are forked and compared."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count

from fireyard import Sandbox
from fireyard.bench.results import Figure, Row, Rows, figure
from fireyard.bench.target import UNPOOLED_MIB, Target, run_or_fail
from fireyard.bench.timing import milliseconds, sample_interleaved, seconds_of, wait_until
from fireyard.model import limits
from fireyard.system.programs import HostError

_PAUSE_SECONDS = 2
_READ_ONLY = "ls /usr/bin | wc -l"
_MAKE_TREE = """python3 -c '
import os
for number in range({files}):
    os.makedirs(f"tree/{{number // 100}}", exist_ok=True)
    with open(f"tree/{{number // 100}}/{{number}}.txt", "w") as file:
        file.write(str(number))'"""


def measure(target: Target) -> Rows:
    """Time the same run with and without history, and then use the run's steps."""
    commands = target.effort.of(50, quick=2)
    writing = [f"seq {1000 * number} >out-{number}.txt" for number in range(commands)]
    with target.create() as plain:
        without = _time_run(plain, writing)
    with _with_history(target) as box:
        yield Row(
            measure=f"A run of {commands} commands with history",
            value=_time_run(box, writing),
            unit="s",
            baseline=Figure(name="without", value=without),
            at_most=1.05,
            is_emulated=target.is_emulated,
        )
        yield from _forks(target, box, last=commands)
    yield _storage(target, commands)
    yield _diffs(target)


@contextmanager
def _with_history(target: Target) -> Iterator[Sandbox]:
    with target.create(history=True) as box:
        try:
            yield box
        finally:
            box.history.delete()


def _time_run(box: Sandbox, commands: list[str]) -> float:
    """Return the seconds from the create's reply to the last command's reply."""
    started = time.perf_counter()
    for number, command in enumerate(commands):
        time.sleep(_PAUSE_SECONDS if number else 0)
        run_or_fail(box, command)
    return time.perf_counter() - started


def _await_stored(box: Sandbox) -> None:
    wait_until(lambda: all(step.is_stored for step in box.history.list()), "the steps' uploads")


def _forks(target: Target, box: Sandbox, last: int) -> Rows:
    checkpoint = box.checkpoint()
    _await_stored(box)

    def time_to_output(path: str, body: dict[str, object]) -> float:
        seconds, made = target.http.timed("POST", path, body)
        (child,) = made.get("items", [made])
        with Sandbox.connect(child["id"], client=target.client):
            return seconds + target.time_first_output(child["id"], "echo")

    fork = partial(time_to_output, f"/v1/sandboxes/{box.id}/fork")
    try:
        *from_steps, from_checkpoint = sample_interleaved(
            target.effort.of(15, quick=1),
            *(partial(fork, {"step": step, "history": False}) for step in (0, last)),
            partial(time_to_output, "/v1/sandboxes", target.request(checkpoint=checkpoint.id)),
        )
    finally:
        target.client.delete_checkpoint(checkpoint.id)
    for name, samples in zip(("first", "last"), from_steps, strict=True):
        yield Row(
            measure=f"Fork from the {name} step, to first output",
            value=milliseconds(samples),
            unit="ms",
            baseline=figure("a checkpoint", from_checkpoint, milliseconds),
            at_most=1.3,
            is_emulated=target.is_emulated,
        )


def _storage(target: Target, commands: int) -> Row:
    def stored_bytes() -> int:
        _await_stored(box)
        name = target.client.identity().organisation
        return target.client.get_organisation(name).used_stored_bytes

    with _with_history(target) as box:
        before = stored_bytes()
        _time_run(box, [_READ_ONLY] * commands)
        each = (stored_bytes() - before) / commands
    return Row(
        measure="Storage for a step that changes nothing on disk",
        value=each / limits.MIB,
        unit="MiB",
        baseline=Figure(name="guest memory", value=UNPOOLED_MIB),
        at_most=0.02,
    )


def _diffs(target: Target) -> Row:
    large, small = target.effort.of(20_000, quick=300), 200
    with _with_history(target) as in_large, _with_history(target) as in_small:
        probes = []
        for box, files in ((in_large, large), (in_small, small)):
            run_or_fail(box, _MAKE_TREE.format(files=files))
            probes.append(partial(_time_new_diff, box, count(1)))
        ours, theirs = sample_interleaved(target.effort.of(5, quick=1), *probes)
    return Row(
        measure=f"Diff of one changed file among {large}",
        value=milliseconds(ours),
        unit="ms",
        baseline=figure(f"among {small}", theirs, milliseconds),
        at_most=3,
        is_emulated=target.is_emulated,
    )


def _time_new_diff(box: Sandbox, steps: Iterator[int]) -> float:
    """Make a new step first, because a host remembers a diff for a while."""
    run_or_fail(box, "echo more >>tree/1/100.txt")
    _await_stored(box)
    step, paths = next(steps), list[str]()
    seconds = seconds_of(lambda: paths.extend(it.path for it in box.history.diff(step, step + 1)))
    if len(paths) != 1 or not paths[0].endswith("tree/1/100.txt"):
        raise HostError(f"The diff of one changed file listed {paths[:5]}.")
    return seconds
