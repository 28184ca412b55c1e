"""Telling guests which authorities to trust, once those differ from what they were booted with.

No snapshot records what its guest trusts. So after a rotation each VM is told once, by every
worker that runs it, and a guest that is up to date does nothing.
"""

import asyncio
import logging
import re
from urllib.parse import parse_qs

from starlette.types import ASGIApp, Receive, Scope, Send

from fireyard.guest.framing import FramingError, Message
from fireyard.model.errors import FireyardError
from fireyard.model.gateway import GATEWAY_ADDRESS
from fireyard.model.hosts import RegistrationResponse
from fireyard.worker.host import Host
from fireyard.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_CALL_TO_GUEST = re.compile(r"/v1/sandboxes/([a-z0-9]+)/guest")


class GuestTrust:
    def __init__(
        self, host: Host, admission: RegistrationResponse, settings: WorkerSettings
    ) -> None:
        self.is_needed = admission.guest_authority_has_changed
        self.is_telling = self.is_needed
        """Until each guest that was running when this worker started has been told."""
        self._host = host
        self._authority = admission.guest_authority
        self._settings = settings
        self._told: dict[tuple[str, int], asyncio.Task[None]] = {}

    async def keep(self) -> None:
        """For guests that nobody calls, but whose own processes start others."""
        while self.is_needed:
            reports = self._host.reports().items()
            running = {(name, vm.generation) for name, vm in reports if vm.status == "running"}
            self._told = {vm: task for vm, task in self._told.items() if vm in running}
            await asyncio.gather(*(self.tell(*vm) for vm in running))
            self.is_telling = False
            await asyncio.sleep(self._settings.heartbeat_seconds)

    async def tell(self, sandbox_id: str, generation: int) -> None:
        vm = sandbox_id, generation
        if vm not in self._told:
            self._told[vm] = asyncio.create_task(self._tell(*vm))
        await asyncio.shield(self._told[vm])

    async def _tell(self, sandbox_id: str, generation: int) -> None:
        try:
            async with asyncio.timeout(self._settings.guest_silence_seconds / 4):
                refusal = await self._call(sandbox_id, generation, is_renewal=True)
                if "is_renewal" in repr(refusal):  # An older agent, which can only add.
                    refusal = await self._call(sandbox_id, generation)
        except FireyardError:  # It is paused, or still starting.
            self._told.pop((sandbox_id, generation), None)
            return
        except (TimeoutError, FramingError) as error:
            refusal = error
        if refusal:
            log.warning("sandbox %s has not confirmed its authorities: %.300r", sandbox_id, refusal)

    async def _call(self, sandbox_id: str, generation: int, **options: bool) -> object:
        arguments = {"resolver": GATEWAY_ADDRESS, "authority": self._authority, **options}
        call = Message({"method": "machine.use_gateway", "arguments": arguments})
        reply = await self._host.require(sandbox_id, generation).relay(call.encode())
        return Message.decode(reply).header.get("error")


class TellGuestsFirst:
    """So that the first command after a resume already trusts the gateway."""

    def __init__(self, app: ASGIApp, trust: GuestTrust) -> None:
        self._app = app
        self._trust = trust

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._trust.is_needed and (call := _CALL_TO_GUEST.fullmatch(scope.get("path", ""))):
            (generation,) = parse_qs(scope["query_string"])[b"generation"]
            await self._trust.tell(call[1], int(generation))
        await self._app(scope, receive, send)
