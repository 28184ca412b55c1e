"""Usage: python -m fireyard.control [serve | migrate]"""

import asyncio
import socket
import ssl
import sys
from functools import partial

import uvloop
from fastapi import FastAPI
from starlette.middleware import Middleware

from fireyard.control.controllers.leader import run_controllers_when_leader
from fireyard.control.data_plane.pool import DataProcesses
from fireyard.control.data_plane.process import run_data_process
from fireyard.control.http.app import create_app
from fireyard.control.http.shared.worker_routes import HideWorkerRoutes
from fireyard.control.migration import run_migration
from fireyard.control.runtime.clock import Clock
from fireyard.control.runtime.database_watch import watch_database
from fireyard.control.schedule import list_controllers
from fireyard.control.settings import ControlSettings, MigrationSettings
from fireyard.control.wiring import open_services
from fireyard.model.errors import Code, UnavailableError
from fireyard.serving.budgets import Budgets
from fireyard.serving.metrics import serve_metrics
from fireyard.serving.process import (
    Server,
    allow_clean_up,
    configure_server,
    listen,
    prepare_process,
)
from fireyard.serving.tracing import start_tracing
from fireyard.store.database import open_database
from fireyard.store.schema import is_migrated
from fireyard.system.fork_server import ForkServer


def run_replica(settings: ControlSettings) -> None:
    """Run the API process. Its data processes are forked with the application already built."""
    app = create_app()
    if settings.tls_listen_address:
        # This middleware goes last, because an exposed port may serve any path.
        plain = (settings.listen_address, settings.port)
        app.user_middleware.append(Middleware(HideWorkerRoutes, plain))
    forks = ForkServer(partial(run_data_process, app, settings))
    uvloop.run(_run_api_process(app, settings, DataProcesses(forks, settings.data_processes)))


async def _run_api_process(app: FastAPI, settings: ControlSettings, data: DataProcesses) -> None:
    """Serve the API and run the controllers until the process is told to stop."""
    start_tracing("fireyard-control")
    async with open_database(settings.database_url, settings.database_secret_arn) as database:
        if not await is_migrated(database):
            raise SystemExit(
                "The database schema is out of date. Run `python -m fireyard.control migrate`."
            )
        async with (
            open_services(database, settings, Clock()) as services,
            asyncio.TaskGroup() as tasks,
        ):
            app.state.services = services
            config = configure_server(app, Budgets(settings.request_read_seconds), data.route)
            server = Server(config, _listeners(settings))
            controllers = tasks.create_task(
                run_controllers_when_leader(services, list_controllers(settings))
            )
            scaling = tasks.create_task(data.scale_forever(server.adopt))
            services.background.start(watch_database(database, settings.controller_seconds))
            serve_metrics()

            async def stop_data_processes() -> None:
                scaling.cancel()
                await data.stop()

            allow_clean_up()
            await server.serve_until_stopped(stop_data_processes)
            controllers.cancel()


def _listeners(settings: ControlSettings) -> dict[socket.socket, ssl.SSLContext | None]:
    listeners: dict[socket.socket, ssl.SSLContext | None] = {
        listen(settings.listen_address, settings.port): None
    }
    if folder := settings.tls_dir:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(folder / "tls.crt", folder / "tls.key")
        address = settings.tls_listen_address or settings.listen_address
        listeners[listen(address, settings.tls_port)] = tls
    return listeners


def main(action: str = "serve") -> None:
    """Run the server or the migration, and exit with a clear message if it cannot start."""
    prepare_process()
    try:
        if action == "serve":
            run_replica(ControlSettings.load_for_program())
        elif action == "migrate":
            uvloop.run(run_migration(MigrationSettings.load_for_program()))
        else:
            raise SystemExit(__doc__)
    except UnavailableError as error:
        if error.code != Code.DATABASE_UNAVAILABLE:
            raise SystemExit(f"Cannot decrypt the platform's secrets. {error}") from error
        raise SystemExit(f"Cannot reach the database: {error.__cause__}") from error


if __name__ == "__main__":
    main(*sys.argv[1:2])
