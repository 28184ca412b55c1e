"""One gateway process: the sandboxes of its shard, and the worker whose orders it follows."""

import asyncio
import logging
import socket
from contextlib import closing
from functools import partial

import aiohttp

from fireyard.gateway.credentials import ControlLink
from fireyard.gateway.heap import HeapTrimmer
from fireyard.gateway.identities import Identities
from fireyard.gateway.journal import Journal
from fireyard.gateway.listeners import Listeners
from fireyard.gateway.metrics import DecisionCounts
from fireyard.gateway.outside import Outside
from fireyard.gateway.settings import GatewaySettings
from fireyard.gateway.tenant import Shared, Tenant
from fireyard.model import limits
from fireyard.model.gateway import GatewayHello, GatewayReport, GatewayRequest
from fireyard.serving.local_link import LocalLink, socket_address

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
# Trimming pauses every sandbox, so it is not done for one that never held this much.
_WORTH_TRIMMING_BYTES = limits.MIB


class Gateway:
    def __init__(
        self,
        settings: GatewaySettings,
        outside: Outside,
        control: aiohttp.ClientSession,
        counts: DecisionCounts,
        shard: int,
    ) -> None:
        link = ControlLink(settings.control_url, control)
        self._shared = Shared(settings, outside, link, Journal(partial(counts.add, shard)))
        self._heap = HeapTrimmer()
        self._shard = shard
        self._sandboxes: dict[str, Listeners] = {}

    async def obey_worker(self) -> None:
        """While the worker is away, sandboxes are served as it last said."""
        address = socket_address(self._shared.settings.gateway_socket)
        last_fault = None
        while True:
            connection = socket.socket(socket.AF_UNIX)
            with closing(LocalLink(connection)) as link:
                try:
                    connection.connect(address)
                    last_fault = None
                    await self._converse(link)
                except OSError as error:
                    if str(error) != last_fault:
                        log.info("shard %d has no worker: %s", self._shard, error)
                    last_fault = str(error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _converse(self, link: LocalLink) -> None:
        if link.peer_uid != 0:
            raise PermissionError("the socket is not root's")
        hello = GatewayHello(
            shard=self._shard,
            shards=self._shared.settings.gateway_processes,
            namespaces={name: served.namespace for name, served in self._sandboxes.items()},
            wants_journal_file=True,
        )
        await link.send(hello)
        while True:
            order, descriptors = await link.receive(GatewayRequest)
            if order.has_journal_file:
                self._shared.journal.use_file(descriptors.pop())
            await self.carry_out(order, [socket.socket(fileno=passed) for passed in descriptors])
            with self._shared.journal.reporting() as decisions:
                await link.send(GatewayReport(decisions=decisions))

    async def carry_out(self, order: GatewayRequest, sockets: list[socket.socket]) -> None:
        if order.authority:
            self._shared.identities = Identities(order.authority)
        for sandbox_id in order.detach:
            await self._detach(sandbox_id)
        if not (attach := order.attach):
            return
        if sockets:
            await self._detach(attach.sandbox_id)
            tenant = Tenant(attach.sandbox_id, attach.settings, self._shared)
            self._sandboxes[attach.sandbox_id] = Listeners(tenant, attach.namespace, sockets)
        elif served := self._sandboxes.get(attach.sandbox_id):
            await served.configure(attach.settings)

    async def _detach(self, sandbox_id: str) -> None:
        if served := self._sandboxes.pop(sandbox_id, None):
            await served.close()
            if served.memory.peak > _WORTH_TRIMMING_BYTES:
                self._heap.trim_soon()
