"""Reaching the database, the objects and the files of the platform in a data folder."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from fireyard.local import programs
from fireyard.local.backup.create import Source
from fireyard.local.layout import DataDir
from fireyard.local.postgres import Postgres
from fireyard.local.seed import wait_for_database
from fireyard.local.service import stop_all
from fireyard.model.connection import CONNECTION_FILE
from fireyard.objects import open_object_store
from fireyard.system.files import locked
from fireyard.system.programs import HostError

_START_SECONDS = 120


@contextmanager
def open_source(data: DataDir) -> Iterator[Source]:
    """Yield the platform for a backup. If it is down, only its database runs for the block."""
    if (config := data.read_config()) is None:
        raise HostError(f"There is no platform in {data.root}. Give its folder as --data-dir.")
    source = Source(
        programs.database_url(data, config),
        open_object_store(config.bucket or str(data.objects)),
        lambda: _read_files(data),
    )
    postgres = Postgres(data)
    with locked(data.lock):
        is_running = programs.watchdog(data).is_running() or postgres.stoppable().is_running()
        if not (config.database_url or is_running):
            if not postgres.exists():
                raise HostError(
                    f"The database of {data.root} is missing. Run `fireyard backup restore`."
                )
            with running_postgres(data):
                yield source
            return
    # Without the lock, so that a backup never delays `fireyard down` at a shutdown.
    asyncio.run(wait_for_database(source.database_url, seconds=0, check_server=lambda: None))
    yield source


@contextmanager
def running_postgres(data: DataDir) -> Iterator[str]:
    """Run the folder's own PostgreSQL for the block, and yield its URL. It is created if needed."""
    for folder in (data.logs, data.pid_files):
        folder.mkdir(mode=0o700, exist_ok=True)
    postgres = Postgres(data)
    try:
        postgres.prepare()
        server = postgres.service()
        server.start()
        asyncio.run(wait_for_database(postgres.url, _START_SECONDS, server.require_running))
        yield postgres.url
    finally:
        stop_postgres(data)


def stop_postgres(data: DataDir) -> None:
    """Stop the folder's own PostgreSQL if it is running, and remove its mount."""
    postgres = Postgres(data)
    stop_all([postgres.stoppable()])
    postgres.release()


def _read_files(data: DataDir) -> dict[str, bytes]:
    if not data.master_key.exists():
        raise HostError(
            f"No backup was made, because {data.master_key} is missing. "
            "Copy the file back from the `state` folder of a backup."
        )
    paths = [
        data.master_key,
        data.settings_file,
        data.config_file,
        data.root / CONNECTION_FILE,
        # With a new CA, every user would have to log in again.
        *sorted(data.generated_ca.parent.glob("*")),
    ]
    return {str(path.relative_to(data.root)): path.read_bytes() for path in paths if path.exists()}
