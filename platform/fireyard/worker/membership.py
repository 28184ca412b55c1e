"""This worker's standing with control: its certificate, and the heartbeats that keep it listed."""

import asyncio
import logging
import signal
import ssl
from importlib.metadata import version
from pathlib import Path

import aiohttp

from fireyard.model.errors import FireyardError
from fireyard.model.gateway import HostCa
from fireyard.model.hosts import (
    HEARTBEAT_PATH,
    REGISTER_PATH,
    Heartbeat,
    HeartbeatResponse,
    Registration,
    RegistrationResponse,
    authorities_id,
)
from fireyard.model.ids import new_id
from fireyard.serving.certificates import certificate_request, new_private_key, private_key_pem
from fireyard.serving.tls import configure_mutual_tls
from fireyard.system.files import write_atomically
from fireyard.system.programs import HostError
from fireyard.worker.base_snapshots import BaseSnapshots
from fireyard.worker.control_client import ControlClient
from fireyard.worker.guest_trust import GuestTrust
from fireyard.worker.host import Host
from fireyard.worker.machines import Machines
from fireyard.worker.roll_call import RollCall
from fireyard.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1


class Membership:
    def __init__(
        self,
        host: Host,
        machines: Machines,
        settings: WorkerSettings,
        url: str,
        control: ControlClient,
    ) -> None:
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._host = host
        self._settings = settings
        self._control = control
        self._tidying: asyncio.Task[None] | None = None
        self._key = new_private_key()
        self._gateway_key = new_private_key()
        self._registration = Registration(
            host=settings.host_name,
            url=url,
            certificate_request=certificate_request(self._key),
            gateway_certificate_request=certificate_request(self._gateway_key),
            vmm=machines.driver.name,
            vmm_version=machines.driver.version,
            loads=machines.loads,
            worker_release=settings.worker_release or version("fireyard"),
            memory_mib=host.memory_mib,
            max_sandboxes=settings.max_sandboxes,
            volume_id=_volume_id(settings.worker_dir),
        )

    async def register(self) -> RegistrationResponse:
        """Keep asking until control admits this host. Its VMs run on meanwhile."""
        delay = _FIRST_RETRY_SECONDS
        while True:
            try:
                reply = await self._control.post(REGISTER_PATH, self._registration)
            except (aiohttp.ClientError, OSError) as error:
                log.warning("cannot register with control: %s", error)
                await asyncio.sleep(delay)
                delay = min(1.5 * delay, self._settings.heartbeat_seconds)
                continue
            admission = RegistrationResponse.model_validate_json(reply)
            configure_mutual_tls(self.tls, self._key, admission.certificate, admission.authority)
            await self._host.gateway.set_authority(
                HostCa(
                    certificate=admission.gateway_certificate,
                    private_key=private_key_pem(self._gateway_key),
                )
            )
            log.info("registered as %s at %s", self._registration.host, self._registration.url)
            return admission

    async def send_heartbeats(
        self, admission: RegistrationResponse, bases: BaseSnapshots, trust: GuestTrust
    ) -> None:
        authorities = authorities_id(admission.authority, admission.guest_authority)
        last_reply_time, roll_call = None, RollCall()
        while True:
            pause = self._settings.heartbeat_seconds
            heartbeat = Heartbeat(
                host=self._settings.host_name,
                vms=self._host.reports(),
                snapshots=self._host.snapshots.ids(),
                has_gateway=self._host.gateway.is_connected,
                usage=self._host.watch.usage.model_copy(update={"bases": bases.shapes()}),
                authorities=authorities,
                is_telling_guests=trust.is_telling,
                collected_after=last_reply_time,
            )
            try:
                orders = HeartbeatResponse.model_validate_json(
                    await self._control.post(HEARTBEAT_PATH, roll_call.shorten(heartbeat))
                )
                if orders.authorities_are_outdated:
                    # No key, TLS session or connection under the old ones outlives the process.
                    log.info("an authority was rotated; ending, to be started again")
                    return signal.raise_signal(signal.SIGTERM)
                last_reply_time, pause = orders.time, max(pause, orders.wait_seconds)
                roll_call.note_answer(orders)
                # Slow work on the disk must not make this host seem silent.
                self._tidying = asyncio.create_task(self._tidy(orders, after=self._tidying))
            except (aiohttp.ClientError, OSError, FireyardError, HostError) as error:
                log.warning("heartbeat failed: %s", error)
                if isinstance(error, aiohttp.ClientResponseError) and error.status == 404:
                    await self.register()
            await asyncio.sleep(pause)

    async def _tidy(self, orders: HeartbeatResponse, after: asyncio.Task[None] | None) -> None:
        if after:
            await asyncio.wait([after])
        try:
            await self._host.tidy(orders)
        except (OSError, FireyardError, HostError) as error:
            log.warning("tidying failed: %s", error)


def _volume_id(worker_dir: Path) -> str:
    """It tells this host from an earlier one of the same name."""
    file = worker_dir / "volume-id"
    if not file.exists():
        write_atomically(file, new_id())
    return file.read_text()
