"""Bulk data: a file in, a file out, and a command's output."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from fireyard.bench.results import Row, Rows, figure
from fireyard.bench.target import Target
from fireyard.bench.timing import Probe, percentile, sample_interleaved
from fireyard.model import limits
from fireyard.system.programs import HostError

_FILE = "bulk"


def measure(target: Target) -> Rows:
    """Compare the API's throughput with that of the raw guest channel."""
    megabytes = target.effort.of(100, quick=2)
    content = os.urandom(megabytes * 500_000).hex().encode()
    command = f"cat {_FILE}"

    def rate(samples: Sequence[float]) -> float:
        return megabytes / percentile(samples)

    def receive(method: str, path: str, body: dict[str, str] | None, accept: str) -> float:
        started, received = time.perf_counter(), 0
        response = target.http.open(method, path, body, Accept=accept)
        while part := response.read(limits.MIB):
            received += len(part)
        if received < len(content):
            raise HostError(f"{method} {path} gave {received} bytes of {len(content)}.")
        return time.perf_counter() - started

    with ExitStack() as stack:
        box = stack.enter_context(target.create())
        agent = None
        if target.machine:
            agent = stack.enter_context(
                stack.enter_context(target.machine.bare_vms(box.id)).agent()
            )
        file, commands = (
            f"/v1/sandboxes/{box.id}/{p}" for p in (f"files?path={_FILE}", "commands")
        )
        probes: dict[str, tuple[Probe, Probe | None]] = {
            "Upload": (
                lambda: target.http.timed("PUT", file, content)[0],
                partial(agent.upload, _FILE, content) if agent else None,
            ),
            "Download": (
                partial(receive, "GET", file, None, "*/*"),
                partial(agent.download, _FILE) if agent else None,
            ),
            "Stdout": (
                partial(receive, "POST", commands, {"command": command}, "text/event-stream"),
                partial(agent.whole_output, command) if agent else None,
            ),
        }
        for name, pair in probes.items():
            ours, theirs = sample_interleaved(target.effort.of(3, quick=1), *pair)
            yield Row(
                measure=f"{name} of {megabytes} MB",
                value=rate(ours),
                unit="MB/s",
                baseline=figure("raw channel", theirs, rate),
                at_least=0.7 if name == "Stdout" else 0.8,
                is_emulated=target.is_emulated,
            )
