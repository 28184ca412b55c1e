"""Updating the egress CAs that guests trust, after a rotation.

No snapshot records which CAs its guest trusts. So after a rotation, every worker that runs a VM
sends the CAs to the VM once. A guest that is already up to date does nothing.
"""

import asyncio
import logging
import re
from urllib.parse import parse_qs

from starlette.types import ASGIApp, Receive, Scope, Send

from fireyard.model.errors import FireyardError, GuestError
from fireyard.model.gateway import GATEWAY_ADDRESS
from fireyard.model.guest_protocol.machine import MachineUseGateway
from fireyard.model.hosts import RegistrationResponse
from fireyard.worker.agent.channel import decode_reply, encode_call
from fireyard.worker.sandboxes.host import SandboxHost
from fireyard.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_CALL_TO_GUEST = re.compile(r"/v1/sandboxes/([a-z0-9]+)/guest")


class GuestTrust:
    """Sends the current egress CAs to each of this host's guests, once."""

    def __init__(
        self, host: SandboxHost, registration: RegistrationResponse, settings: WorkerSettings
    ) -> None:
        self.is_needed = registration.guest_authority_has_changed
        self.is_updating = self.is_needed
        """True until every guest that was running when this worker started has been updated."""
        self._host = host
        self._ca = registration.guest_authority
        self._settings = settings
        self._updates: dict[tuple[str, int], asyncio.Task[None]] = {}

    async def run(self) -> None:
        """Update running guests periodically, until cancelled.

        This covers guests that get no calls, but whose own processes make TLS connections.
        """
        while self.is_needed:
            reports = self._host.reports().items()
            running = {(name, vm.generation) for name, vm in reports if vm.status == "running"}
            self._updates = {vm: task for vm, task in self._updates.items() if vm in running}
            await asyncio.gather(*(self.update(*vm) for vm in running))
            self.is_updating = False
            await asyncio.sleep(self._settings.heartbeat_seconds)

    async def update(self, sandbox_id: str, generation: int) -> None:
        """Update one guest, unless that is already done. Concurrent callers share the update."""
        vm = sandbox_id, generation
        if vm not in self._updates:
            self._updates[vm] = asyncio.create_task(self._update(*vm))
        await asyncio.shield(self._updates[vm])

    async def _update(self, sandbox_id: str, generation: int) -> None:
        call = MachineUseGateway(resolver=GATEWAY_ADDRESS, authority=self._ca, is_renewal=True)
        try:
            async with asyncio.timeout(self._settings.guest_silence_seconds / 4):
                sandbox = self._host.require(sandbox_id, generation)
                decode_reply(call, await sandbox.relay(encode_call(call)))
        except (GuestError, TimeoutError) as error:
            log.warning("sandbox %s has not confirmed the egress CAs: %.300r", sandbox_id, error)
        except FireyardError:  # The VM is paused, or still starting.
            self._updates.pop((sandbox_id, generation), None)


class UpdateTrustFirst:
    """Middleware that updates a guest before relaying a call to it.

    The first command after a resume therefore already trusts the gateway.
    """

    def __init__(self, app: ASGIApp, trust: GuestTrust) -> None:
        self._app = app
        self._trust = trust

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one ASGI request."""
        if self._trust.is_needed and (call := _CALL_TO_GUEST.fullmatch(scope.get("path", ""))):
            (generation,) = parse_qs(scope["query_string"])[b"generation"]
            await self._trust.update(call[1], int(generation))
        await self._app(scope, receive, send)
