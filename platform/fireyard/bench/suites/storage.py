"""That saves, moves and resumes cost in proportion to what changed, and not to what exists."""

import asyncio
import shlex
import time
from functools import partial

from fireyard import Sandbox
from fireyard.bench.results import Figure, Row, Rows, figure
from fireyard.bench.storage_platform import StoragePlatform, open_storage_platform
from fireyard.bench.target import Target, run_or_fail
from fireyard.bench.throttled_store import time_downloads
from fireyard.bench.timing import milliseconds, sample_interleaved, seconds_of, wait_until
from fireyard.model.sandboxes import DEFAULT_CHECKPOINT_SECONDS

# Records the longest time for which it has not run, since the file was last removed.
_WATCH_FOR_PAUSES = """
import os, time
longest, last = 0, time.time()
while True:
    time.sleep(0.02)
    now = time.time()
    longest = max(longest if os.path.exists("/dev/shm/pause") else 0, now - last)
    last = now
    with open("/dev/shm/next", "w") as file:
        file.write(str(longest))
    os.rename("/dev/shm/next", "/dev/shm/pause")
"""
# Keeps rewriting 150 MB of memory and a 50 MB file, and counts its steps.
_KEEP_BUSY = """
import itertools, os
noise, memory = os.urandom(2_000_000), bytearray(150_000_000)
file, count = (os.open(path, os.O_WRONLY | os.O_CREAT) for path in ("busy", "/dev/shm/steps"))
for step in itertools.count():
    block = noise[step * 7919 % 1_000_000 :][:1_000_000]
    memory[step % 150 * 1_000_000 : (step % 150 + 1) * 1_000_000] = block
    os.pwrite(file, block, step % 50 * 1_000_000)
    os.pwrite(count, b"%12d" % step, 0)
"""


def measure(target: Target) -> Rows:
    """Measure on a platform of the suite's own, because a move needs a host to be drained."""
    with open_storage_platform(target.require_machine(), target.effort) as platform:
        with platform.create() as first:  # The first save also stores the shared boot snapshot.
            first.suspend()
        yield from _checkpoints(platform)
        yield _volume_saves(platform)
        yield _move(platform)
        yield _throttled_fetch(platform)
        yield _resume(platform)
        yield _background_save(platform)
        yield _worker_memory(platform)


def _write(box: Sandbox, path: str, kilobytes: int, at_kilobytes: int = 0) -> None:
    run_or_fail(
        box,
        f"dd if=/dev/urandom of={path} conv=notrunc bs=1M iflag=count_bytes,fullblock "
        f"oflag=seek_bytes count={kilobytes * 1000} seek={at_kilobytes * 1000}",
    )


def _start(box: Sandbox, program: str, signal_file: str) -> None:
    box.start(f"python3 -c {shlex.quote(program)}")
    run_or_fail(box, f"until [ -s {signal_file} ]; do sleep 0.1; done")


def _checkpoints(platform: StoragePlatform) -> Rows:
    effort = platform.target.effort
    size_mb, count = effort.of(100, quick=5), effort.of(10, quick=2)
    with platform.create() as box, platform.create() as idle, platform.create() as empty:
        offsets = iter(range(size_mb))

        def change_and_time(sandbox: Sandbox) -> float:
            _write(sandbox, "data", 1000, next(offsets) * 1000 if sandbox is box else 0)
            return seconds_of(sandbox.checkpoint)

        _write(box, "data", size_mb * 1000)
        first = platform.bytes_stored_by(box.checkpoint)
        later = sum(platform.bytes_stored_by(partial(change_and_time, box)) for _ in range(count))
        for baseline in (idle, empty):
            baseline.checkpoint()
        samples, *baselines = sample_interleaved(
            effort.of(9, quick=1),
            partial(change_and_time, box),
            partial(seconds_of, idle.checkpoint),
            partial(change_and_time, empty),
        )
    yield Row(
        measure=f"Stored by {size_mb} MB, then {count} checkpoints of 1 MB",
        value=(first + later) / 1e6,
        unit="MB",
        baseline=Figure(name="first checkpoint", value=first / 1e6),
        at_most=1.5,
    )
    names = ("empty sandbox, no change", "empty sandbox, same change")
    for name, theirs in zip(names, baselines, strict=True):
        yield Row(
            measure=f"Checkpoint of 1 MB, after those {count}",
            value=milliseconds(samples),
            unit="ms",
            baseline=figure(name, theirs, milliseconds),
            at_most=1.5,
            is_emulated=platform.target.is_emulated,
        )


def _volume_saves(platform: StoragePlatform) -> Row:
    effort, volumes = platform.target.effort, platform.target.client.volumes
    size_mb, count = effort.of(100, quick=5), effort.of(5, quick=1)
    volumes.create("data")
    with platform.create(volumes=[{"name": "data", "path": "/data"}]) as box:
        sizes = []
        for number in range(count + 1):
            _write(box, "/data/file", 1000 if number else size_mb * 1000, number * 1000)
            sizes.append(platform.bytes_stored_by(partial(volumes.save, "data")))
    return Row(
        measure=f"Stored by {size_mb} MB, then {count} volume saves of 1 MB",
        value=sum(sizes) / 1e6,
        unit="MB",
        baseline=Figure(name="first save", value=sizes[0] / 1e6),
        at_most=1.3,
    )


def _move(platform: StoragePlatform) -> Row:
    effort, fleet = platform.target.effort, platform.target.client.fleet
    size_mb = effort.of(500, quick=5)

    def longest_pause(box: Sandbox) -> float:
        home = str(box.refresh().host)
        run_or_fail(box, "for n in 1 2 3; do rm -f /dev/shm/pause; sleep 0.1; done")
        fleet.drain(home)
        wait_until(lambda: box.refresh().host != home, "a move")
        seconds = float(box.run("sleep 0.2; cat /dev/shm/pause").stdout)
        fleet.uncordon(home)
        return seconds

    def sample(files_mb: int) -> list[float]:
        with platform.create() as box:  # A drain would move any other sandbox too.
            _write(box, "data", files_mb * 1000)
            _start(box, _WATCH_FOR_PAUSES, "/dev/shm/pause")
            box.checkpoint()
            return [longest_pause(box) for _ in range(effort.of(5, quick=1))]

    return Row(
        measure=f"Longest freeze in a move, with {size_mb} MB of files",
        value=milliseconds(sample(size_mb)),
        unit="ms",
        baseline=figure("empty sandbox", sample(0), milliseconds),
        at_most=2,
        is_emulated=platform.target.is_emulated,
    )


def _throttled_fetch(platform: StoragePlatform) -> Row:
    size_mb = platform.target.effort.of(100, quick=10)
    (folder := platform.data.root / "fetched").mkdir()
    ours, single = asyncio.run(time_downloads(folder, size_mb * 1_000_000))
    return Row(
        measure=f"Fetch of {size_mb} MB from a store that throttles each connection",
        value=size_mb / ours,
        unit="MB/s",
        baseline=Figure(name="one connection", value=size_mb / single),
        at_least=6,
    )


def _resume(platform: StoragePlatform) -> Row:
    effort, client = platform.target.effort, platform.target.client
    count = effort.of(200, quick=3)

    def time_resume(box: Sandbox) -> float:
        box.suspend()
        platform.forget_snapshots()
        return seconds_of(box.resume)

    with platform.create() as old, platform.create() as new:
        for box, checkpoints in ((old, count), (new, 1)):
            _write(box, "data", 10_000)
            for number in range(checkpoints):
                _write(box, "data", 50, number * 50)
                client.delete_checkpoint(box.checkpoint().id)
        probes = (partial(time_resume, box) for box in (old, new))
        samples, baseline = sample_interleaved(effort.of(7, quick=1), *probes)
    return Row(
        measure=f"Resume with an empty cache, after {count} checkpoints",
        value=milliseconds(samples),
        unit="ms",
        baseline=figure("after one", baseline, milliseconds),
        at_most=1.3,
        is_emulated=platform.target.is_emulated,
    )


def _background_save(platform: StoragePlatform) -> Row:
    """Compare a guest's progress in a period that has one save with a period that has none."""
    period = platform.target.effort.of(30, quick=2)
    with platform.create() as box:

        def progress() -> tuple[int, float]:
            return int(box.files.read("/dev/shm/steps")), time.monotonic()

        _start(box, _KEEP_BUSY, "/dev/shm/steps")
        box.checkpoint()
        saved_at, (first_steps, first_time) = box.refresh().saved_at, progress()
        time.sleep(period)
        middle_steps, middle_time = progress()
        box.update(checkpoint_every=period)
        wait_until(lambda: box.refresh().saved_at != saved_at, "a background save")
        last_steps, last_time = progress()
    undisturbed_rate = (middle_steps - first_steps) / (middle_time - first_time)
    lost_seconds = last_time - middle_time - (last_steps - middle_steps) / undisturbed_rate
    return Row(
        measure="A busy guest's time lost to background saves",
        value=100 * lost_seconds / DEFAULT_CHECKPOINT_SECONDS,
        unit="%",
        at_most=3,
        needs_baseline=False,
        is_emulated=platform.target.is_emulated,
    )


def _worker_memory(platform: StoragePlatform) -> Row:
    size_mb = platform.target.effort.of(100, quick=2)

    def suspend_and_fetch(box: Sandbox) -> None:
        box.suspend()
        platform.forget_snapshots()
        box.resume()

    def peak_with(files_mb: int) -> float:
        with platform.create() as box:
            _write(box, "data", files_mb * 1000)
            return platform.peak_worker_mib(partial(suspend_and_fetch, box))

    small = peak_with(size_mb)
    return Row(
        measure=f"Worker's peak memory in a suspend and resume of {10 * size_mb} MB",
        value=peak_with(10 * size_mb),
        unit="MiB",
        baseline=Figure(name=f"{size_mb} MB", value=small),
        at_most=1.25,
    )
