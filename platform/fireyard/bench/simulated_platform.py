"""A real control process and PostgreSQL, with simulated hosts."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fireyard.bench import simulated_fleet
from fireyard.bench.machine import LocalMachine
from fireyard.bench.processes import cpu_seconds_of
from fireyard.bench.scratch import free_port, module, scratch_data, start_postgres, start_server
from fireyard.bench.target import Effort, Target
from fireyard.bench.timing import wait_until
from fireyard.images.cache import BuildCache, default_cache_dir
from fireyard.images.template import base_template
from fireyard.local.layout import DataDir
from fireyard.local.seed import seed
from fireyard.local.service import Service
from fireyard.model.connection import Connection
from fireyard.objects import open_object_store


@dataclass(frozen=True)
class SimulatedPlatform:
    """A running control plane and database, whose hosts are simulated."""

    target: Target
    connection: Connection
    data: DataDir

    @contextmanager
    def cpu_meter(self) -> Iterator[dict[str, float]]:
        """Yield a dict that, after the block, has the CPU seconds that each process used."""
        before = {program: self._cpu_seconds(program) for program in ("control", "postgres")}
        spent: dict[str, float] = {}
        yield spent
        spent |= {program: self._cpu_seconds(program) - then for program, then in before.items()}

    def pid_of(self, program: str) -> int:
        """Return the process id of `control` or `postgres`."""
        return int((self.data.pid_files / f"{program}.pid").read_text())

    def _cpu_seconds(self, program: str) -> float:
        return cpu_seconds_of(self.pid_of(program))


@contextmanager
def open_simulated_platform(
    machine: LocalMachine,
    effort: Effort,
    hosts: int,
    sandboxes_each: int,
    spare_places: int,
    name: str = "hosts",
) -> Iterator[SimulatedPlatform]:
    """Yield the platform once all its hosts are ready. The operator owns the sandboxes."""
    with scratch_data(machine.scratch / f"{name}-{hosts}") as data:
        connection = _start_control(data)
        command = module(
            simulated_fleet.__name__, data.root, connection.url, hosts, sandboxes_each, spare_places
        )
        workers = Service(data, "simulated-fleet", command)
        workers.start()
        target = Target(connection, effort, machine=None)

        def has_joined() -> bool:
            workers.require_running()
            time.sleep(1)
            return sum(host.is_ready for host in target.client.list_hosts()) == hosts

        wait_until(has_joined, "the simulated hosts to join")
        yield SimulatedPlatform(target, connection, data)


def _start_control(data: DataDir) -> Connection:
    url, port = start_postgres(data), free_port()
    template = base_template(BuildCache(default_cache_dir()))
    api_key = asyncio.run(
        seed(url, open_object_store(str(data.objects)), template, earlier_key=None)
    )
    for secret in (data.worker_token, data.master_key):
        secret.write_text(secrets.token_hex(32))
    settings = {
        "database_url": url,
        "port": port,
        "object_store": data.objects,
        "master_key_file": data.master_key,
        "worker_token_file": data.worker_token,
        "metrics_port": "",
        "pools": "{}",
    }
    variables = {f"FIREYARD_{name.upper()}": str(value) for name, value in settings.items()}
    start_server(Service(data, "control", module("fireyard.control"), variables), port)
    return Connection(url=f"http://127.0.0.1:{port}", api_key=api_key)
