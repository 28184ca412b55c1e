"""One sandbox's listeners, and the connections and queries that they have taken."""

import asyncio
import logging
import socket
import struct
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from fireyard.gateway import names
from fireyard.gateway.allowance import CONNECTION_BYTES, REQUEST_BYTES
from fireyard.gateway.flow import Flow
from fireyard.gateway.journal import Attempt
from fireyard.gateway.memory import Memory
from fireyard.gateway.refusal import RefusalError
from fireyard.gateway.tenant import Tenant
from fireyard.model.gateway import EgressSettings
from fireyard.serving.local_link import until_readable

log = logging.getLogger(__name__)

_IP_PKTINFO = 8
_PACKET_INFO = struct.Struct("i4s4s")
_QUERIES_IN_FLIGHT = 64
# Past the cap, this many more are kept for long enough to be told why they are refused.
_SPARE_CONNECTIONS = 16
_ACCEPT_RETRY_SECONDS = 0.1
_CANCEL_AGAIN_SECONDS = 0.1


class Listeners:
    def __init__(self, tenant: Tenant, namespace: int, sockets: list[socket.socket]) -> None:
        self.namespace = namespace
        self._tenant = tenant
        self._sockets = sockets
        self._tasks: set[asyncio.Task[None]] = set()
        self._flows: dict[asyncio.Task[None], Flow] = {}
        for listener in sockets:
            listener.setblocking(False)
            is_tcp = listener.type == socket.SOCK_STREAM
            self._start(self._accept(listener) if is_tcp else self._take_queries(listener))

    @property
    def memory(self) -> Memory:
        return self._tenant.memory

    async def configure(self, egress: EgressSettings) -> None:
        """Return once every flow that the new settings do not allow is cut."""
        self._tenant.configure(egress)
        await _end([task for task, flow in self._flows.items() if not flow.confirm()])

    async def close(self) -> None:
        await _end(list(self._tasks))
        for listener in self._sockets:
            listener.close()

    async def _accept(self, listener: socket.socket) -> None:
        cap = self._tenant.shared.settings.egress_connections
        too_many = f"the sandbox has {cap} open connections, the limit"
        while True:
            await until_readable(listener)
            try:
                connection, _ = listener.accept()
            except OSError:
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            if len(self._flows) >= cap + _SPARE_CONNECTIONS:
                with connection:
                    self._tenant.note(Attempt("tcp", *connection.getsockname()), False, too_many)
            else:
                is_full = len(self._flows) >= cap
                self._serve(connection, RefusalError(too_many, 429, 1) if is_full else None)
            await self._tenant.allowance.spend(CONNECTION_BYTES)

    def _serve(self, connection: socket.socket, refusal: RefusalError | None) -> None:
        flow = Flow(self._tenant, connection, refusal)
        task = self._start(flow.run())
        self._flows[task] = flow
        task.add_done_callback(lambda _: self._flows.pop(task).release())

    async def _take_queries(self, listener: socket.socket) -> None:
        listener.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
        room = asyncio.Semaphore(_QUERIES_IN_FLIGHT)

        async def reply(query: bytes, asked: bytes, guest: tuple[str, int]) -> None:
            # It must come from whichever server the guest believes that it asked.
            source = (socket.IPPROTO_IP, _IP_PKTINFO, _PACKET_INFO.pack(0, asked, bytes(4)))
            if answer := await names.answer(self._tenant, query, over_tcp=False):
                with suppress(OSError):
                    listener.sendmsg([answer], [source], 0, guest)

        while True:
            await until_readable(listener)
            try:
                query, ((_, _, info),), _, guest = listener.recvmsg(
                    names.QUERY_BYTES, socket.CMSG_SPACE(_PACKET_INFO.size)
                )
            except OSError:
                continue
            await room.acquire()
            task = self._start(reply(query, _PACKET_INFO.unpack(info)[2], guest))
            task.add_done_callback(lambda _: room.release())
            await self._tenant.allowance.spend(REQUEST_BYTES)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("serving sandbox %s failed", self._tenant.id, exc_info=error)


async def _end(tasks: list[asyncio.Task[None]]) -> None:
    # A library may swallow a cancellation that comes just as its answer does.
    while tasks := [task for task in tasks if task.cancel()]:
        await asyncio.wait(tasks, timeout=_CANCEL_AGAIN_SECONDS)
