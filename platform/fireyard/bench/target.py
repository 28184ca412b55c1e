"""The platform that is measured, and how thoroughly."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fireyard import Client, Sandbox
from fireyard.bench.plain_http import PlainHttp
from fireyard.bench.results import NotMeasurableError
from fireyard.bench.timing import wait_until
from fireyard.model.connection import Connection
from fireyard.model.errors import NotFoundError
from fireyard.model.ids import new_id
from fireyard.system.programs import HostError

if TYPE_CHECKING:
    from fireyard.bench.machine import LocalMachine

MEMORY_MIB = 512
# No other pool is likely to hold these sizes, so a create hits or misses as the suite intends.
POOLED_MIB, UNPOOLED_MIB = MEMORY_MIB - 2, MEMORY_MIB - 4

_LIFETIME_SECONDS = 3600


@dataclass(frozen=True)
class Effort:
    """How thoroughly the suites run: `--quick`, `--soak-minutes` and `--first-release`."""

    is_quick: bool
    soak_minutes: float
    first_release: Path | None = None

    def of(self, full: int, quick: int) -> int:
        """Return the count to use: `quick` in a quick run, or else `full`."""
        return quick if self.is_quick else full


class Target:
    """The platform under test. It labels the sandboxes that it creates, for later cleanup."""

    def __init__(
        self, connection: Connection, effort: Effort, machine: "LocalMachine | None"
    ) -> None:
        self.connection = connection
        self.client = Client(connection.url, connection.api_key)
        self.http = PlainHttp(connection.url, connection.api_key)
        self.effort = effort
        self.machine = machine
        self._label = {"bench": new_id()}

    def require_machine(self) -> "LocalMachine":
        """Return the local machine, or raise `NotMeasurableError` for a remote platform."""
        if self.machine is None:
            raise NotMeasurableError("This suite needs root, and a platform from `fireyard up`.")
        return self.machine

    @cached_property
    def is_emulated(self) -> bool:
        """Whether sandboxes run under QEMU's emulation. The first use creates a sandbox."""
        with self.create() as box:
            return box.info.vmm == "qemu"

    def request(self, **changes: Any) -> dict[str, Any]:
        """Return the body of a create. The lifetime cleans up after a run that is killed."""
        return {
            "memory_mib": UNPOOLED_MIB,
            "metadata": self._label,
            "lifetime": _LIFETIME_SECONDS,
            **changes,
        }

    def create(self, **changes: Any) -> Sandbox:
        """Create a labelled sandbox through the SDK, without timing the create."""
        return Sandbox.create(client=self.client, **self.request(**changes))

    def time_create(self, source: str, **changes: Any) -> tuple[float, str]:
        """Return a create's seconds and the sandbox's id. Raise unless it came from `source`."""
        seconds, made = self.http.timed("POST", "/v1/sandboxes", self.request(**changes))
        if made["source"] != source:
            raise HostError(f"A sandbox came from a {made['source']}, and not from a {source}.")
        return seconds, made["id"]

    def time_first_output(self, sandbox_id: str, command: str | list[str]) -> float:
        """Run a command to its end, and return the seconds until its first output."""
        started, field = time.perf_counter(), "command" if isinstance(command, str) else "argv"
        path = f"/v1/sandboxes/{sandbox_id}/commands"
        events = self.http.open("POST", path, {field: command}, Accept="text/event-stream")
        has_output = any(line.startswith(b"event: stdout") for line in events)
        seconds = time.perf_counter() - started
        events.read()
        if not has_output:
            raise HostError(f"`{command}` wrote nothing.")
        return seconds

    def delete_all(self) -> None:
        """Delete every sandbox that has this run's label."""
        for info in list(self.client.list_sandboxes(metadata=self._label)):
            with suppress(NotFoundError):
                Sandbox.connect(info.id, client=self.client).delete()

    @contextmanager
    def pool(self, size: int) -> Iterator[Callable[[], None]]:
        """Keep a warm pool for the block. Yield a function that waits until the pool is full."""
        if not self.client.identity().is_operator:
            raise NotMeasurableError("This suite makes a warm pool, which needs an operator's key.")
        pools, name = self.client.pools, "fireyard-bench"
        pools.set(name, memory_mib=POOLED_MIB, min_size=size, max_size=size)
        try:
            yield lambda: wait_until(lambda: pools.get(name).ready == size, f"pool {name} to fill")
        finally:
            pools.delete(name)


def run_or_fail(box: Sandbox, command: str) -> None:
    """Run a command in the sandbox, and raise `HostError` unless it exits with 0."""
    if (result := box.run(command)).exit_code:
        raise HostError(f"`{command}` exited with {result.exit_code}: {result.stderr[-500:]}")
