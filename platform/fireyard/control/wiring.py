"""Everything that a control process is made of, and how it is put together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fireyard.control.builds.readers import Readers
from fireyard.control.builds.uploads import UPLOAD_PART_BYTES, Uploads
from fireyard.control.cloud import open_cloud
from fireyard.control.cloud.provider import Cloud
from fireyard.control.egress.credentials import Credentials
from fireyard.control.egress.enforcement import Egress
from fireyard.control.guest.client import Guest
from fireyard.control.guest.streams import Streams
from fireyard.control.runtime.background import Background
from fireyard.control.runtime.clock import Clock
from fireyard.control.runtime.fair_database import FairDatabase
from fireyard.control.sandboxes.activity import note_activity
from fireyard.control.sandboxes.checkpoint import Checkpoints
from fireyard.control.sandboxes.create import Lifecycle
from fireyard.control.sandboxes.executor import Executor, require_not_quarantined
from fireyard.control.sandboxes.fork import Forks
from fireyard.control.sandboxes.move import Moves
from fireyard.control.sandboxes.pool_claims import PoolClaims
from fireyard.control.sandboxes.resume import Sleep
from fireyard.control.sandboxes.sources import Sources
from fireyard.control.sandboxes.steps.launch import Launcher
from fireyard.control.sandboxes.volumes import Volumes
from fireyard.control.secrets.platform_secrets import PlatformSecrets
from fireyard.control.secrets.rotation import Rotation
from fireyard.control.secrets.vault import Vault
from fireyard.control.secrets.worker_ca import WorkerCa
from fireyard.control.settings import ControlSettings
from fireyard.control.tenancy.callers import Callers
from fireyard.control.tenancy.rate_limits import RateLimiter
from fireyard.control.workers.client import Workers, open_workers
from fireyard.control.workers.heartbeat_interval import HeartbeatInterval
from fireyard.control.workers.identity import WorkerIdentity, open_worker_identity
from fireyard.objects import ObjectStore, open_object_store
from fireyard.store.database import Database
from fireyard.store.fleet import hosts
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


@dataclass(frozen=True)
class Services:
    settings: ControlSettings
    clock: Clock
    database: Database
    link_authority: WorkerCa
    vault: Vault
    secrets: PlatformSecrets
    rotation: Rotation
    workers: Workers
    worker_identity: WorkerIdentity
    egress: Egress
    objects: ObjectStore
    background: Background
    cloud: Cloud | None
    starts: Launcher
    moves: Moves
    origins: Sources
    operations: Executor
    lifecycle: Lifecycle
    sleep: Sleep
    checkpoints: Checkpoints
    forks: Forks
    volumes: Volumes
    uploads: Uploads
    credentials: Credentials
    streams: Streams
    callers: Callers
    readers: Readers
    heartbeat_pace: HeartbeatInterval

    async def reach_guest(self, sandbox: SandboxRow, kind: type[Guest] = Guest) -> Guest:
        """It counts as activity, and wakes the sandbox."""
        require_not_quarantined(sandbox)
        if sandbox.idle.wake or sandbox.is_awake:
            sandbox = await note_activity(self.database, sandbox)
        return self.guest_of(
            await self.egress.require_in_force(await self.sleep.wake(sandbox)), kind
        )

    async def list_hosts(self) -> list[HostRow]:
        return await hosts.list_all(self.database, self.settings.host_silence_seconds)

    def guest_of(self, sandbox: SandboxRow, kind: type[Guest] = Guest) -> Guest:
        outage_seconds = self.settings.worker_outage_seconds
        return kind(sandbox, self.operations, self.sleep, self.workers, outage_seconds)


@asynccontextmanager
async def open_services(
    database: Database, settings: ControlSettings, clock: Clock
) -> AsyncIterator[Services]:
    database = FairDatabase(database)
    vault = Vault(settings)
    link_authority = await WorkerCa.load(database, vault)
    secrets = await PlatformSecrets.load(database, vault.master)
    rotation = Rotation(database, link_authority, secrets, vault, settings)
    background, readers = Background(), Readers()
    async with (
        open_workers(
            link_authority, settings.worker_call_seconds, settings.worker_outage_seconds, clock
        ) as workers,
        open_worker_identity(settings) as worker_identity,
    ):
        egress = Egress(database, workers, secrets, background, settings)
        starts = Launcher(database, workers, egress)
        moves = Moves(database, workers, starts, background, settings)
        operations = Executor(database, workers, egress, starts, moves, background, settings)
        checkpoints = Checkpoints(database, operations)
        origins = Sources(database, checkpoints)
        pools = PoolClaims(database, background, settings)
        volumes = Volumes(database, operations)
        lifecycle = Lifecycle(database, operations, origins, egress, pools, volumes, settings)
        objects = open_object_store(settings.object_store, part_bytes=UPLOAD_PART_BYTES)
        background.start(rotation.follow())
        try:
            yield Services(
                settings,
                clock,
                database,
                link_authority,
                vault,
                secrets,
                rotation,
                workers,
                worker_identity,
                egress,
                objects,
                background,
                open_cloud(settings.host_groups, settings.local_group),
                starts,
                moves,
                origins,
                operations,
                lifecycle,
                Sleep(database, operations, workers, settings),
                checkpoints,
                Forks(database, operations, settings),
                volumes,
                Uploads(database, objects, settings),
                Credentials(database, vault, secrets, lifecycle, egress),
                Streams(database, background, settings),
                Callers(database, RateLimiter(database, clock)),
                readers,
                HeartbeatInterval(settings.host_silence_seconds),
            )
        finally:
            await background.cancel_all()
            await readers.close()
