"""One gateway process, which serves a share of the host's sandboxes for the worker."""

import asyncio
import logging
import socket
from contextlib import closing
from functools import partial

import aiohttp

from fireyard.gateway.context import SandboxContext, SharedContext
from fireyard.gateway.control_client import ControlClient
from fireyard.gateway.inbound.certificates import CertificateIssuer
from fireyard.gateway.inbound.listeners import Listeners
from fireyard.gateway.journal import Journal
from fireyard.gateway.metrics import DecisionCounts
from fireyard.gateway.outbound.dialer import Dialer
from fireyard.gateway.quotas.heap import HeapTrimmer
from fireyard.gateway.settings import GatewaySettings
from fireyard.model import limits
from fireyard.model.gateway import GatewayHello, GatewayReport, GatewayRequest
from fireyard.serving.local_link import LocalLink, socket_address

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
# Trimming pauses every sandbox, so it is skipped after a sandbox that never held this much.
_WORTH_TRIMMING_BYTES = limits.MIB


class GatewayShard:
    """Attaches, configures and detaches sandboxes as the worker requests."""

    def __init__(
        self,
        settings: GatewaySettings,
        dialer: Dialer,
        control: aiohttp.ClientSession,
        counts: DecisionCounts,
        shard: int,
    ) -> None:
        link = ControlClient(settings.control_url, control)
        self._shared = SharedContext(settings, dialer, link, Journal(partial(counts.add, shard)))
        self._heap = HeapTrimmer()
        self._shard = shard
        self._sandboxes: dict[str, Listeners] = {}

    async def serve_worker(self) -> None:
        """Serve the worker's requests, and reconnect whenever the link fails.

        While the worker is unreachable, sandboxes keep their latest settings.
        """
        address = socket_address(self._shared.settings.gateway_socket)
        last_error = None
        while True:
            sock = socket.socket(socket.AF_UNIX)
            with closing(LocalLink(sock)) as link:
                try:
                    sock.connect(address)
                    last_error = None
                    await self._serve_link(link)
                except OSError as error:
                    if str(error) != last_error:
                        log.info("shard %d cannot reach the worker: %s", self._shard, error)
                    last_error = str(error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _serve_link(self, link: LocalLink) -> None:
        if link.peer_uid != 0:
            raise PermissionError("the process that listens on the socket is not running as root")
        hello = GatewayHello(
            shard=self._shard,
            shards=self._shared.settings.gateway_processes,
            namespaces={name: listeners.namespace for name, listeners in self._sandboxes.items()},
            wants_journal_file=True,
        )
        await link.send(hello)
        while True:
            request, descriptors = await link.receive(GatewayRequest)
            if request.has_journal_file:
                self._shared.journal.use_file(descriptors.pop())
            await self.apply(request, [socket.socket(fileno=passed) for passed in descriptors])
            with self._shared.journal.reporting() as decisions:
                await link.send(GatewayReport(decisions=decisions))

    async def apply(self, request: GatewayRequest, sockets: list[socket.socket]) -> None:
        """Apply one request. `sockets` are the listeners of a sandbox that is being attached."""
        if request.authority:
            self._shared.issuer = CertificateIssuer(request.authority)
        for sandbox_id in request.detach:
            await self._detach(sandbox_id)
        if not (attach := request.attach):
            return
        if sockets:
            await self._detach(attach.sandbox_id)
            sandbox = SandboxContext(attach.sandbox_id, attach.settings, self._shared)
            self._sandboxes[attach.sandbox_id] = Listeners(sandbox, attach.namespace, sockets)
        elif listeners := self._sandboxes.get(attach.sandbox_id):
            await listeners.configure(attach.settings)

    async def _detach(self, sandbox_id: str) -> None:
        if listeners := self._sandboxes.pop(sandbox_id, None):
            await listeners.close()
            if listeners.memory.peak > _WORTH_TRIMMING_BYTES:
                self._heap.trim_soon()
