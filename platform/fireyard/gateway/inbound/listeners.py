"""Accept one sandbox's TCP connections and DNS queries."""

import asyncio
import logging
import socket
import struct
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from fireyard.gateway.context import SandboxContext
from fireyard.gateway.denial import DenialError
from fireyard.gateway.inbound import dns_server
from fireyard.gateway.inbound.flow import Flow
from fireyard.gateway.journal import Attempt
from fireyard.gateway.quotas.memory import MemoryAccount
from fireyard.gateway.quotas.rate_limiter import CONNECTION_BYTES, REQUEST_BYTES
from fireyard.model.gateway import EgressSettings
from fireyard.serving.local_link import until_readable

log = logging.getLogger(__name__)

_IP_PKTINFO = 8
_PACKET_INFO = struct.Struct("i4s4s")
_QUERIES_IN_FLIGHT = 64
# Past the limit, this many more connections are accepted, only to be told why they are denied.
_EXTRA_CONNECTIONS = 16
_ACCEPT_RETRY_SECONDS = 0.1
_CANCEL_AGAIN_SECONDS = 0.1


class Listeners:
    """Serves one sandbox's listening sockets, and owns the tasks that they start."""

    def __init__(
        self, sandbox: SandboxContext, namespace: int, sockets: list[socket.socket]
    ) -> None:
        self.namespace = namespace
        self._sandbox = sandbox
        self._sockets = sockets
        self._tasks: set[asyncio.Task[None]] = set()
        self._flows: dict[asyncio.Task[None], Flow] = {}
        for listener in sockets:
            listener.setblocking(False)
            is_tcp = listener.type == socket.SOCK_STREAM
            self._start(self._accept(listener) if is_tcp else self._take_queries(listener))

    @property
    def memory(self) -> MemoryAccount:
        """The sandbox's memory account."""
        return self._sandbox.memory

    async def configure(self, egress: EgressSettings) -> None:
        """Apply new settings, and return once every flow that they forbid is aborted."""
        self._sandbox.configure(egress)
        await _end([task for task, flow in self._flows.items() if not flow.recheck()])

    async def close(self) -> None:
        """Abort all of the sandbox's connections and queries, and close its listeners."""
        await _end(list(self._tasks))
        for listener in self._sockets:
            listener.close()

    async def _accept(self, listener: socket.socket) -> None:
        cap = self._sandbox.shared.settings.egress_connections
        too_many = f"the sandbox has {cap} open connections, the limit"
        while True:
            await until_readable(listener)
            try:
                sock, _ = listener.accept()
            except OSError:
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            if len(self._flows) >= cap + _EXTRA_CONNECTIONS:
                with sock:
                    self._sandbox.record_decision(
                        Attempt("tcp", *sock.getsockname()), False, too_many
                    )
            else:
                is_full = len(self._flows) >= cap
                self._serve(sock, DenialError(too_many, 429, 1) if is_full else None)
            await self._sandbox.rate_limiter.spend(CONNECTION_BYTES)

    def _serve(self, sock: socket.socket, denial: DenialError | None) -> None:
        flow = Flow(self._sandbox, sock, denial)
        task = self._start(flow.run())
        self._flows[task] = flow
        task.add_done_callback(lambda _: self._flows.pop(task).release())

    async def _take_queries(self, listener: socket.socket) -> None:
        listener.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
        room = asyncio.Semaphore(_QUERIES_IN_FLIGHT)

        async def reply(query: bytes, asked: bytes, guest: tuple[str, int]) -> None:
            # The reply must come from the address to which the guest sent the query.
            source = (socket.IPPROTO_IP, _IP_PKTINFO, _PACKET_INFO.pack(0, asked, bytes(4)))
            if answer := await dns_server.answer(self._sandbox, query, over_tcp=False):
                with suppress(OSError):
                    listener.sendmsg([answer], [source], 0, guest)

        while True:
            await until_readable(listener)
            try:
                query, ((_, _, info),), _, guest = listener.recvmsg(
                    dns_server.QUERY_BYTES, socket.CMSG_SPACE(_PACKET_INFO.size)
                )
            except OSError:
                continue
            await room.acquire()
            task = self._start(reply(query, _PACKET_INFO.unpack(info)[2], guest))
            task.add_done_callback(lambda _: room.release())
            await self._sandbox.rate_limiter.spend(REQUEST_BYTES)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("serving sandbox %s failed", self._sandbox.id, exc_info=error)


async def _end(tasks: list[asyncio.Task[None]]) -> None:
    # A library may swallow a cancellation that comes just as its answer does.
    while tasks := [task for task in tasks if task.cancel()]:
        await asyncio.wait(tasks, timeout=_CANCEL_AGAIN_SECONDS)
