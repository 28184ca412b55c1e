"""The API's latency while files move, against its latency while the CPUs are just as busy."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from fireyard.bench.contention import TenantClient, judge, repeating, sample_steadily
from fireyard.bench.plain_http import PlainHttp
from fireyard.bench.results import Rows
from fireyard.bench.target import Target
from fireyard.model import limits

_TRANSFERS, _SANDBOXES = 8, 2
_INTERVAL_SECONDS = 0.1


def measure(target: Target) -> Rows:
    """Half of the transfers are uploads, and half are downloads."""
    target.require_machine()
    content = os.urandom(target.effort.of(8, quick=1) * limits.MIB)
    client = TenantClient(target.connection.url, target.connection.api_key)

    def transfer(sandbox_id: str, is_upload: bool) -> None:
        http, path = PlainHttp(client.url, client.api_key), f"/v1/sandboxes/{sandbox_id}/files"
        if is_upload:
            http.open("PUT", f"{path}?path=written", content).read()
        else:
            http.open("GET", f"{path}?path=read").read()
        http.close()

    with ExitStack() as stack:
        boxes = [stack.enter_context(target.create()) for _ in range(_SANDBOXES)]
        for box in boxes:
            box.files.write("read", content)
        sample = partial(
            sample_steadily,
            lambda: client.timed("GET", f"/v1/sandboxes/{boxes[0].id}")[0],
            target.effort.of(200, quick=10),
            _INTERVAL_SECONDS,
        )
        works = [
            partial(transfer, boxes[number % _SANDBOXES].id, number < _TRANSFERS / 2)
            for number in range(_TRANSFERS)
        ]
        with repeating(works, interval_seconds=0):
            started, busy_before = time.monotonic(), _busy_seconds()
            disturbed = sample()
            busy_cpus = (_busy_seconds() - busy_before) / (time.monotonic() - started)
        with _spinning(round(busy_cpus)):
            baseline = sample()
    row = judge(f"Get a sandbox during {_TRANSFERS} bulk transfers", baseline, disturbed)
    yield row.model_copy(update={"at_most": 2})


def _busy_seconds() -> float:
    user, nice, system, _, _, interrupts, soft = Path("/proc/stat").read_text().split()[1:8]
    return sum(map(int, (user, nice, system, interrupts, soft))) / os.sysconf("SC_CLK_TCK")


@contextmanager
def _spinning(cpus: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(cpus):
            spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            stack.enter_context(spinner)
            stack.callback(spinner.kill)
        yield
