"""Data folders, databases and programs that last for one suite."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fireyard.bench.timing import wait_until
from fireyard.local.down import discard
from fireyard.local.layout import DataDir
from fireyard.local.postgres import Postgres, installed_versions
from fireyard.local.seed import wait_for_database
from fireyard.local.service import Service
from fireyard.system.programs import HostError, last_lines

_START_SECONDS = 120


@contextmanager
def scratch_data(root: Path) -> Iterator[DataDir]:
    """Yield a new data folder. Afterwards, stop its processes and delete the folder."""
    data = DataDir(root)
    try:
        for folder in (data.logs, data.pid_files, data.objects):
            folder.mkdir(mode=0o700, parents=True)
        yield data
    finally:
        discard(data)


def start_postgres(data: DataDir) -> str:
    """Start a PostgreSQL server in the data folder, and return its URL."""
    if not installed_versions():
        raise HostError("This suite needs PostgreSQL, which is not installed. Run `scripts/setup`.")
    postgres = Postgres(data)
    postgres.prepare()
    server = postgres.service()
    server.start()
    asyncio.run(wait_for_database(postgres.url, _START_SECONDS, server.require_running))
    return postgres.url


def module(name: str, *arguments: object) -> list[str]:
    """Return the command that runs a Python module with this interpreter."""
    return [sys.executable, "-P", "-m", name, *map(str, arguments)]


def run_fireyard(data: DataDir, *arguments: str, **settings: str) -> bytes:
    """Run the CLI on a scratch platform, with only these FIREYARD_ variables. Return its stdout."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("FIREYARD_") or name == "FIREYARD_CACHE_DIR"
    }
    done = subprocess.run(
        module("fireyard", *arguments),
        env=kept | settings | {"FIREYARD_DATA_DIR": str(data.root)},
        capture_output=True,
    )
    if done.returncode:
        raise HostError(f"`fireyard {arguments[0]}` failed:\n{last_lines(done.stderr)}")
    return done.stdout


def free_port() -> int:
    """Return a loopback port that is unused now."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def start_server(server: Service, port: int, address: str = "127.0.0.1") -> None:
    """Start a service, and wait until it accepts connections."""

    def is_listening() -> bool:
        server.require_running()
        with socket.socket() as probe:
            return probe.connect_ex((address, port)) == 0

    server.start()
    wait_until(is_listening, f"{server.name} to listen")
