"""Set up a component's process, and run its HTTP server."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI

from fireyard.model import limits
from fireyard.serving.budgets import Budgets
from fireyard.serving.connections import WebSocketConnection
from fireyard.serving.handover import MovableConnection, Origin, Route
from fireyard.serving.logs import log_as_json

# Longer than any client or load balancer keeps an idle connection, so the peer closes first.
_KEEP_ALIVE_SECONDS = 4000
_SHUTDOWN_SECONDS = 3
_BACKLOG = 2048
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def prepare_process() -> None:
    """Switch to JSON logs, and raise the limit on open files to its maximum."""
    log_as_json()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def allow_clean_up() -> None:
    """Give the code after a server a few seconds to run. uvicorn ends by raising SIGTERM again."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_SHUTDOWN_SECONDS))


def listen(address: str, port: int) -> socket.socket:
    """Return a listening TCP socket with a backlog that can absorb a burst."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server(
        (address, port), family=family, backlog=_BACKLOG, dualstack_ipv6=address == "::"
    )


def configure_server(
    app: FastAPI, budgets: Budgets | None, route: Route = lambda head: None
) -> uvicorn.Config:
    """Return uvicorn's settings. A server that anyone can reach needs `budgets`."""
    protocols: dict[str, Any] = {"ws": "wsproto"}
    if budgets:
        protocols = {
            "http": partial(MovableConnection, budgets, route),
            "ws": partial(WebSocketConnection, budgets),
        }
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        ws_max_size=limits.WEBSOCKET_MESSAGE_BYTES,
        ws_per_message_deflate=False,  # wsproto inflates a frame before its size is checked.
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        **protocols,
    )
    config.load()
    return config


class Server(uvicorn.Server):
    """uvicorn's server, whose listeners would otherwise share one TLS context, read from files."""

    def __init__(
        self, config: uvicorn.Config, listeners: Mapping[socket.socket, ssl.SSLContext | None]
    ) -> None:
        super().__init__(config)
        self._listeners = listeners
        self._adopting: set[asyncio.Task[Any]] = set()

    async def serve_until_stopped(self, *also_stop: Callable[[], Awaitable[None]]) -> None:
        """Serve until SIGTERM or SIGINT. `also_stop` run while the last requests finish."""
        self._also_stop = also_stop
        gc.freeze()  # Start-up objects live for ever, and would slow every full collection.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

        def is_worth_logging(record: logging.LogRecord) -> bool:
            """Skip requests that a shutdown cancels. uvicorn already logs their number."""
            was_cancelled = record.exc_info and record.exc_info[0] is asyncio.CancelledError
            return not (was_cancelled and self.should_exit)

        logging.getLogger("uvicorn.error").addFilter(is_worth_logging)
        await self.serve([])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start the application, and then accept connections."""
        await super().startup(sockets)
        for listener, tls in self._listeners.items():
            self.servers.append(
                await asyncio.get_running_loop().create_server(
                    self._new_connection, sock=listener, ssl=tls, backlog=_BACKLOG
                )
            )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Finish the open requests."""
        await asyncio.gather(super().shutdown(sockets), *(stop() for stop in self._also_stop))

    def adopt(self, connection: socket.socket, origin: Origin, received: bytes) -> None:
        """Serve a connection that another process has handed over."""
        protocol = partial(self._new_connection, origin, received)
        adopting = asyncio.get_running_loop().connect_accepted_socket(protocol, connection)
        self._adopting.add(task := asyncio.create_task(adopting))
        task.add_done_callback(self._adopting.discard)

    def _new_connection(self, *moved: Origin | bytes) -> Any:
        protocol: Any = self.config.http_protocol_class
        return protocol(
            *moved,
            config=self.config,
            server_state=self.server_state,
            app_state=self.lifespan.state,
        )


async def serve(app: FastAPI, listeners: Mapping[socket.socket, ssl.SSLContext | None]) -> None:
    """Serve trusted clients until SIGTERM or SIGINT."""
    await Server(configure_server(app, None), listeners).serve_until_stopped()
