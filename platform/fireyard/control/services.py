"""Everything that a control process is made of, and how it is put together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fireyard.control.activity import note_activity
from fireyard.control.authority import LinkAuthority
from fireyard.control.background import Background
from fireyard.control.builds.readers import Readers
from fireyard.control.callers import Callers
from fireyard.control.checkpoints import Checkpoints
from fireyard.control.clock import Clock
from fireyard.control.cloud import open_cloud
from fireyard.control.cloud.provider import Cloud
from fireyard.control.credentials import Credentials
from fireyard.control.egress import Egress
from fireyard.control.fair_database import FairDatabase
from fireyard.control.forks import Forks
from fireyard.control.guest import Guest
from fireyard.control.heartbeat_pace import HeartbeatPace
from fireyard.control.lifecycle import Lifecycle
from fireyard.control.moves import Moves
from fireyard.control.operations import Operations, require_free
from fireyard.control.origins import Origins
from fireyard.control.pools import Pools
from fireyard.control.rate_limits import RateLimiter
from fireyard.control.rotation import Rotation
from fireyard.control.settings import ControlSettings
from fireyard.control.sleep import Sleep
from fireyard.control.starts import Starts
from fireyard.control.streams import Streams
from fireyard.control.uploads import UPLOAD_PART_BYTES, Uploads
from fireyard.control.vault.platform_secrets import PlatformSecrets
from fireyard.control.vault.vault import Vault
from fireyard.control.volumes import Volumes
from fireyard.control.worker_identity import WorkerIdentity, open_worker_identity
from fireyard.control.workers import Workers, open_workers
from fireyard.objects import ObjectStore, open_object_store
from fireyard.store import hosts
from fireyard.store.database import Database
from fireyard.store.hosts import HostRow
from fireyard.store.sandbox_rows import SandboxRow


@dataclass(frozen=True)
class Services:
    settings: ControlSettings
    clock: Clock
    database: Database
    link_authority: LinkAuthority
    vault: Vault
    secrets: PlatformSecrets
    rotation: Rotation
    workers: Workers
    worker_identity: WorkerIdentity
    egress: Egress
    objects: ObjectStore
    background: Background
    cloud: Cloud | None
    starts: Starts
    moves: Moves
    origins: Origins
    operations: Operations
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
    heartbeat_pace: HeartbeatPace

    async def reach_guest(self, sandbox: SandboxRow, kind: type[Guest] = Guest) -> Guest:
        """It counts as activity, and wakes the sandbox."""
        require_free(sandbox)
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
    link_authority = await LinkAuthority.load(database, vault)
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
        starts = Starts(database, workers, egress)
        moves = Moves(database, workers, starts, background, settings)
        operations = Operations(database, workers, egress, starts, moves, background, settings)
        checkpoints = Checkpoints(database, operations)
        origins = Origins(database, checkpoints)
        pools = Pools(database, background, settings)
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
                HeartbeatPace(settings.host_silence_seconds),
            )
        finally:
            await background.cancel_all()
            await readers.close()
