"""Images that share a layer: what they store, and how soon each one runs its first command."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from fireyard.bench.image_registry import layer_of, open_registry
from fireyard.bench.results import Figure, NotMeasurableError, Row, Rows, figure
from fireyard.bench.storage_platform import open_storage_platform
from fireyard.bench.target import POOLED_MIB, Target
from fireyard.bench.timing import milliseconds, sample_interleaved
from fireyard.model.errors import NotFoundError
from fireyard.system.programs import HostError

_MB = 1_000_000
_COMMAND = ["/bin/echo", "hello"]


def measure(target: Target) -> Rows:
    """Convert the images without starting them, and then start each image once."""
    machine, effort = target.require_machine(), target.effort
    if (busybox := machine.find_tool("busybox")) is None:
        raise NotMeasurableError("The images need a static busybox.")
    count, megabytes = effort.of(10, quick=2), effort.of(100, quick=4)
    files = {f"lib/{number}": os.urandom(_MB) for number in range(megabytes)}
    shared = layer_of(files | {"bin/echo": Path(busybox).read_bytes()})
    with open_registry() as registry, open_storage_platform(machine, effort, hosts=1) as platform:
        images = [
            registry.add(str(number), shared, layer_of({"app/own": os.urandom(_MB)}))
            for number in range(count)
        ]
        sizes = [platform.bytes_stored_by(partial(_convert, platform.target, it)) for it in images]
        yield Row(
            measure=f"Stored by {count} images that add 1 MB each to a {megabytes} MB layer",
            value=sum(sizes) / _MB,
            unit="MB",
            baseline=Figure(name="one image", value=sizes[0] / _MB),
            at_most=1.5,
        )
        yield _first_output(platform.target, images)


def _convert(target: Target, image: str) -> None:
    """Convert an image without starting it: a missing volume is found after the conversion."""
    with suppress(NotFoundError):
        target.create(image=image, volumes=[{"name": "bench-missing", "path": "/missing"}])
        raise HostError(f"{image} has run, so its first start cannot be measured.")


def _first_output(target: Target, images: list[str]) -> Row:
    unstarted = iter(images)
    with target.pool(1) as wait_until_full:

        def create_and_run(**source: str) -> float:
            wait_until_full()
            seconds, made = target.time_create("pool", memory_mib=POOLED_MIB, **source)
            seconds += target.time_first_output(made, _COMMAND)
            target.http.timed("DELETE", f"/v1/sandboxes/{made}")
            return seconds

        ours, theirs = sample_interleaved(
            len(images), lambda: create_and_run(image=next(unstarted)), create_and_run
        )
    return Row(
        measure="Warm create of a cached image that has never run, then first output",
        value=milliseconds(ours),
        unit="ms",
        baseline=figure("base", theirs, milliseconds),
        at_most=1.5,
        is_emulated=target.is_emulated,
    )
