"""Usage: python -m fireyard.control [serve | migrate]"""

import asyncio
import socket
import ssl
import sys

import uvloop
from starlette.middleware import Middleware

from fireyard.control.controllers.leader import run_controllers_when_leader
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
from fireyard.serving.process import listen, prepare_process, serve
from fireyard.serving.tracing import start_tracing
from fireyard.store.database import open_database
from fireyard.store.schema import is_migrated


async def run_control(settings: ControlSettings) -> None:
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
            app = create_app()
            app.state.services = services
            if settings.tls_listen_address:
                # This middleware goes last, because an exposed port may serve any path.
                plain = (settings.listen_address, settings.port)
                app.user_middleware.append(Middleware(HideWorkerRoutes, plain))
            controllers = tasks.create_task(
                run_controllers_when_leader(services, list_controllers(settings))
            )
            services.background.start(watch_database(database, settings.controller_seconds))
            serve_metrics()
            await serve(app, _listeners(settings), Budgets(settings.request_read_seconds))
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
            uvloop.run(run_control(ControlSettings.load_for_program()))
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
