"""Registering this worker with control, and sending the heartbeats that keep the host ready."""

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
    ca_set_id,
)
from fireyard.model.ids import new_id
from fireyard.serving.certificates import certificate_request, new_private_key, private_key_pem
from fireyard.serving.tls import configure_mutual_tls
from fireyard.system.files import write_atomically
from fireyard.system.programs import HostError
from fireyard.worker.boot.snapshots import BootSnapshots
from fireyard.worker.control_plane.client import ControlClient
from fireyard.worker.control_plane.inventory import InventorySchedule
from fireyard.worker.egress.guest_trust import GuestTrust
from fireyard.worker.machines import Machines
from fireyard.worker.sandboxes.host import SandboxHost
from fireyard.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1
_DISKS_PER_HEARTBEAT = 1000


class Membership:
    """Gets this worker's certificates from control, and reports the host's state."""

    def __init__(
        self,
        host: SandboxHost,
        machines: Machines,
        settings: WorkerSettings,
        url: str,
        control: ControlClient,
    ) -> None:
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._host = host
        self._settings = settings
        self._control = control
        self._reported_disks: set[str] = set()
        self._cleaning: asyncio.Task[None] | None = None
        self._key = new_private_key()
        self._gateway_key = new_private_key()
        self._registration = Registration(
            host=settings.host_name,
            url=url,
            certificate_request=certificate_request(self._key),
            gateway_certificate_request=certificate_request(self._gateway_key),
            vmm=machines.driver.name,
            vmm_version=machines.driver.version,
            loads=machines.compatibility,
            worker_release=settings.worker_release or version("fireyard"),
            memory_mib=host.memory_mib,
            max_sandboxes=settings.max_sandboxes,
            vcpus=host.vcpus,
            volume_id=_volume_id(settings.worker_dir),
        )

    async def register(self) -> RegistrationResponse:
        """Register, retrying until control answers, and install the certificates.

        The host's VMs keep running meanwhile.
        """
        delay = _FIRST_RETRY_SECONDS
        while True:
            try:
                reply = await self._control.post(REGISTER_PATH, self._registration)
            except (aiohttp.ClientError, OSError) as error:
                log.warning("cannot register with control: %s", error)
                await asyncio.sleep(delay)
                delay = min(1.5 * delay, self._settings.heartbeat_seconds)
                continue
            registration = RegistrationResponse.model_validate_json(reply)
            configure_mutual_tls(
                self.tls, self._key, registration.certificate, registration.authority
            )
            await self._host.gateway.set_ca(
                HostCa(
                    certificate=registration.gateway_certificate,
                    private_key=private_key_pem(self._gateway_key),
                )
            )
            self._reported_disks.clear()
            log.info("registered as %s at %s", self._registration.host, self._registration.url)
            return registration

    async def send_heartbeats(
        self, registration: RegistrationResponse, boot_snapshots: BootSnapshots, trust: GuestTrust
    ) -> None:
        """Send heartbeats and act on the responses, until cancelled or a CA is rotated.

        Control can lengthen the interval with `wait_seconds`. `InventorySchedule` decides which
        heartbeats list the VMs.
        """
        authorities = ca_set_id(registration.authority, registration.guest_authority)
        last_reply_time, inventory = None, InventorySchedule()
        while True:
            pause = self._settings.heartbeat_seconds
            disks = self._host.templates.ids
            heartbeat = Heartbeat(
                host=self._settings.host_name,
                vms=self._host.reports(),
                snapshots=self._host.snapshots.ids,
                added_disks=list(disks - self._reported_disks)[:_DISKS_PER_HEARTBEAT],
                removed_disks=list(self._reported_disks - disks)[:_DISKS_PER_HEARTBEAT],
                has_gateway=self._host.gateway.is_connected,
                usage=self._host.monitor.usage.model_copy(
                    update={"bases": boot_snapshots.shapes()}
                ),
                authorities=authorities,
                is_telling_guests=trust.is_updating,
                collected_after=last_reply_time,
            )
            try:
                response = HeartbeatResponse.model_validate_json(
                    await self._control.post(HEARTBEAT_PATH, inventory.trim(heartbeat))
                )
                if response.authorities_are_outdated:
                    # Restarting drops every key, TLS session and connection under the old CAs.
                    log.info("a CA was rotated; exiting so that the worker is restarted")
                    return signal.raise_signal(signal.SIGTERM)
                last_reply_time, pause = response.time, max(pause, response.wait_seconds)
                inventory.record_response(response)
                self._reported_disks ^= {*heartbeat.added_disks, *heartbeat.removed_disks}
                # Slow work on the disk must not make this host seem silent.
                self._cleaning = asyncio.create_task(
                    self._clean_up(response, boot_snapshots, after=self._cleaning)
                )
            except (aiohttp.ClientError, OSError, FireyardError, HostError) as error:
                log.warning("heartbeat failed: %s", error)
                if isinstance(error, aiohttp.ClientResponseError) and error.status == 404:
                    await self.register()
            await asyncio.sleep(pause)

    async def _clean_up(
        self,
        response: HeartbeatResponse,
        boot_snapshots: BootSnapshots,
        after: asyncio.Task[None] | None,
    ) -> None:
        if after:
            await asyncio.wait([after])
        try:
            await self._host.clean_up(response, boot_snapshots.generic_disk)
            await boot_snapshots.forget_evicted()
        except (OSError, FireyardError, HostError) as error:
            log.warning("clean-up failed: %s", error)


def _volume_id(worker_dir: Path) -> str:
    """Return the data disk's id, which tells this host from an earlier host of the same name."""
    file = worker_dir / "volume-id"
    if not file.exists():
        write_atomically(file, new_id())
    return file.read_text()
