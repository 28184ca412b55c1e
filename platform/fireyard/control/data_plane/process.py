"""A data process: the whole application, with no listener and no controllers."""

import asyncio
import logging
import os
import socket
import time
from contextlib import suppress

import uvloop
from fastapi import FastAPI

from fireyard.control.data_plane.bulk import is_bulk
from fireyard.control.runtime import metrics
from fireyard.control.runtime.clock import Clock
from fireyard.control.settings import ControlSettings
from fireyard.control.wiring import open_services
from fireyard.model.errors import UnavailableError
from fireyard.model.fields import Model
from fireyard.serving.budgets import Budgets
from fireyard.serving.handover import Link
from fireyard.serving.process import Server, allow_clean_up, configure_server
from fireyard.serving.tracing import start_tracing
from fireyard.store.database import open_database

log = logging.getLogger(__name__)

REPORT_SECONDS = 1
_START_POLL_SECONDS = 0.01


class Report(Model):
    """What a data process tells the API process. The first report means that it is ready."""

    pid: int
    cpu_share: float
    """The share of one CPU that the process has used since its last report."""
    connections: int
    requests: int
    tally: metrics.Tally


def run_data_process(app: FastAPI, settings: ControlSettings, end: socket.socket) -> None:
    """Serve the connections that arrive on `end`, and send back those that turn to the API."""
    try:
        uvloop.run(_serve(app, settings, end))
    except UnavailableError as error:
        log.warning("a data process could not start, and will be started again: %s", error)


async def _serve(app: FastAPI, settings: ControlSettings, end: socket.socket) -> None:
    start_tracing("fireyard-control")
    metrics.start_tally()
    link = Link(end)
    budgets = Budgets(settings.request_read_seconds)
    config = configure_server(app, budgets, lambda head: None if is_bulk(head) else link)
    server = Server(config, {})
    async with (
        open_database(settings.database_url, settings.database_secret_arn) as database,
        open_services(database, settings, Clock()) as services,
    ):
        app.state.services = services
        # If the API process is killed, its streams must end too, as if they had been its own.
        link.listen(server.adopt, on_report=lambda report: None, on_close=lambda: os._exit(0))
        services.background.start(_report_forever(link, server))
        allow_clean_up()
        await server.serve_until_stopped()


async def _report_forever(link: Link, server: Server) -> None:
    while not server.started:
        await asyncio.sleep(_START_POLL_SECONDS)
    state, cpu_seconds = server.server_state, time.process_time()
    while not server.should_exit:
        before, cpu_seconds = cpu_seconds, time.process_time()
        report = Report(
            pid=os.getpid(),
            cpu_share=(cpu_seconds - before) / REPORT_SECONDS,
            connections=len(state.connections),
            requests=len(state.tasks),
            tally=metrics.take_tally(),
        )
        with suppress(OSError):  # The API process is not reading.
            link.send_report(report)
        await asyncio.sleep(REPORT_SECONDS)
