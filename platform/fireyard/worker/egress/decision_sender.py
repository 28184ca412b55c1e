"""Sending the gateway's egress decisions to control."""

import asyncio
import logging

import aiohttp

from fireyard.model.gateway import DECISIONS_PATH, DecisionBatch
from fireyard.worker.control_plane.client import ControlClient
from fireyard.worker.egress.gateway_link import GatewayLink
from fireyard.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_PER_REQUEST = 200


class DecisionSender:
    """Collects decisions from the gateway, and posts them to control in batches."""

    def __init__(
        self, gateway: GatewayLink, control: ControlClient, settings: WorkerSettings
    ) -> None:
        self._gateway = gateway
        self._control = control
        self._settings = settings
        self._delivering = asyncio.Lock()

    async def deliver_forever(self) -> None:
        """Deliver the decisions every `heartbeat_seconds`, until cancelled."""
        while True:
            await asyncio.sleep(self._settings.heartbeat_seconds)
            await self.deliver()

    async def deliver(self) -> None:
        """Send the waiting decisions. A failed batch is kept, unless control found it invalid."""
        await self._gateway.synchronise()
        waiting = self._gateway.decisions
        async with self._delivering:
            for _ in range(0, len(waiting), _PER_REQUEST):
                taken = waiting.take(_PER_REQUEST)
                batch = DecisionBatch(host=self._settings.host_name, decisions=taken)
                try:
                    await self._control.post(DECISIONS_PATH, batch)
                except (aiohttp.ClientError, OSError) as error:
                    log.warning("cannot deliver egress decisions: %s", error)
                    if getattr(error, "status", None) not in (400, 413):
                        waiting.put_back(taken)
                    return
