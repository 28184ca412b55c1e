"""Builds the objects of a control process, and hands each one its collaborators.

Only HTTP routes and controllers receive `Services`. Every other class takes what it uses.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fireyard.control.approvals.manager import Approvals
from fireyard.control.builds.readers import Readers
from fireyard.control.builds.runner import BuildRunner
from fireyard.control.builds.sandboxes import BuildSandboxes
from fireyard.control.builds.steps import StepRunner
from fireyard.control.builds.submit import BuildSubmitter
from fireyard.control.builds.uploads import Uploads
from fireyard.control.cloud import open_cloud
from fireyard.control.cloud.provider import Cloud
from fireyard.control.credentials.grants import Grants
from fireyard.control.credentials.manager import Credentials
from fireyard.control.credentials.sent_values import SentValues
from fireyard.control.egress.enforcement import Egress
from fireyard.control.fleet.canary import Canary
from fireyard.control.guest.access import GuestAccess
from fireyard.control.guest.streams import Streams
from fireyard.control.history.command_log import CommandLog
from fireyard.control.history.reading import HistoryReader
from fireyard.control.images.converter import ImageConverter
from fireyard.control.images.jobs import HostJobs
from fireyard.control.images.logins import RegistryLogins
from fireyard.control.images.on_demand import OnDemandImages
from fireyard.control.oversight.event_feed import EventFeed
from fireyard.control.oversight.flushing import flushing
from fireyard.control.oversight.key_undo import KeyUndoer
from fireyard.control.oversight.objectives import ObjectiveLog
from fireyard.control.oversight.request_log import RequestLog
from fireyard.control.oversight.top import LoadMeter
from fireyard.control.runtime.background import Background
from fireyard.control.runtime.clock import Clock
from fireyard.control.runtime.fair_database import FairDatabase
from fireyard.control.sandboxes.batch import Batches
from fireyard.control.sandboxes.checkpoint import Checkpoints
from fireyard.control.sandboxes.create import Creator
from fireyard.control.sandboxes.delete import Deleter
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.fork import Forks
from fireyard.control.sandboxes.history import History
from fireyard.control.sandboxes.move import Mover
from fireyard.control.sandboxes.pause import Pauser
from fireyard.control.sandboxes.pool_claims import PoolClaims
from fireyard.control.sandboxes.quarantine import Quarantines
from fireyard.control.sandboxes.resize import Resizer
from fireyard.control.sandboxes.resume import Resumer
from fireyard.control.sandboxes.rollback import Rollbacks
from fireyard.control.sandboxes.sources import Sources
from fireyard.control.sandboxes.steps.context import StepContext
from fireyard.control.sandboxes.steps.launcher import Launcher
from fireyard.control.sandboxes.suspend import Suspender
from fireyard.control.sandboxes.update import Updater
from fireyard.control.sandboxes.volumes import Volumes
from fireyard.control.sandboxes.waiting import WaitingCreates
from fireyard.control.scheduling.dispatcher import Dispatcher
from fireyard.control.scheduling.scheduler import Scheduler
from fireyard.control.secrets.platform_secrets import PlatformSecrets
from fireyard.control.secrets.rotation import Rotation
from fireyard.control.secrets.vault import Vault
from fireyard.control.secrets.worker_ca import WorkerCa
from fireyard.control.settings import ControlSettings
from fireyard.control.storage.bucket import Bucket
from fireyard.control.storage.host_access import HostAccess
from fireyard.control.storage.saves import Saves
from fireyard.control.tenancy.callers import Callers
from fireyard.control.tenancy.rate_limits import RateLimiter
from fireyard.control.workers.client import Workers, open_workers
from fireyard.control.workers.heartbeat_interval import HeartbeatInterval
from fireyard.control.workers.identity import ServiceAccountToken, SharedToken, WorkerIdentity
from fireyard.objects import open_object_store
from fireyard.serving.kubernetes import Kubernetes, open_kubernetes
from fireyard.store.database import Database


@dataclass(frozen=True, kw_only=True)
class Services:
    """Everything that routes and controllers can use, from the lowest layer to the highest."""

    settings: ControlSettings
    clock: Clock
    background: Background
    database: Database
    bucket: Bucket
    cloud: Cloud | None
    kubernetes: Kubernetes | None
    callers: Callers

    vault: Vault
    secrets: PlatformSecrets
    worker_ca: WorkerCa
    rotation: Rotation

    host_access: HostAccess
    workers: Workers
    worker_identity: WorkerIdentity
    heartbeat_interval: HeartbeatInterval
    egress: Egress
    scheduler: Scheduler

    launcher: Launcher
    executor: Executor
    history: History
    creator: Creator
    batches: Batches
    waiting_creates: WaitingCreates
    updater: Updater
    deleter: Deleter
    pauser: Pauser
    suspender: Suspender
    resumer: Resumer
    resizer: Resizer
    mover: Mover
    rollbacks: Rollbacks
    forks: Forks
    checkpoints: Checkpoints
    quarantines: Quarantines
    volumes: Volumes

    guests: GuestAccess
    streams: Streams

    command_log: CommandLog
    history_reader: HistoryReader
    approvals: Approvals
    credentials: Credentials
    grants: Grants
    canary: Canary
    uploads: Uploads
    readers: Readers
    build_runner: BuildRunner
    build_submitter: BuildSubmitter

    event_feed: EventFeed
    key_undoer: KeyUndoer
    load_meter: LoadMeter
    objective_log: ObjectiveLog
    request_log: RequestLog


@asynccontextmanager
async def open_services(
    database: Database, settings: ControlSettings, clock: Clock
) -> AsyncIterator[Services]:
    """Build the services. Leaving the block cancels their background tasks."""
    database = FairDatabase(database)
    vault = Vault(settings)
    worker_ca = await WorkerCa.load(database, vault)
    secrets = await PlatformSecrets.load(database, vault.master)
    rotation = Rotation(database, worker_ca, secrets, vault)
    objects = open_object_store(settings.object_store)
    bucket = Bucket(objects)
    background, readers = Background(), Readers()
    request_log, objective_log = RequestLog(database, clock), ObjectiveLog(database)
    async with (
        flushing(background, clock, request_log.flush, objective_log.flush),
        open_workers(
            database,
            worker_ca,
            settings.worker_call_seconds,
            settings.worker_outage_seconds,
            clock,
            background,
        ) as workers,
        _open_worker_identity(settings) as (worker_identity, kubernetes),
    ):
        egress = Egress(database, workers, secrets, background, settings)
        scheduler = Scheduler(database, settings)
        launcher = Launcher(database, workers, egress)
        step_context = StepContext(database, workers, egress, launcher, background, settings)
        executor = Executor(step_context)
        history = History(step_context, executor)
        callers = Callers(database, RateLimiter(database, clock))
        jobs, logins = HostJobs(database, scheduler, workers), RegistryLogins(database, vault)
        converter = ImageConverter(database, jobs)
        sources = Sources(database, OnDemandImages(converter, jobs, logins, background, clock))
        pool_claims = PoolClaims(database, workers, egress, background, settings)
        creator = Creator(database, executor, scheduler, egress, pool_claims, sources, history)
        dispatcher = Dispatcher(database, scheduler, background, clock)
        deleter = Deleter(database, executor, history, settings)
        pauser = Pauser(database, executor)
        suspender = Suspender(database, executor)
        resumer = Resumer(database, executor, scheduler, pauser, settings)
        checkpoints = Checkpoints(database, executor)
        resizer = Resizer(database, executor, resumer, workers)
        updater = Updater(database, executor, egress, resizer)
        quarantines = Quarantines(database, executor, egress, pauser, checkpoints)
        event_feed = EventFeed(database)
        guests = GuestAccess(database, executor, resumer, history, workers, egress, settings)
        command_log = CommandLog(database, egress, guests, history)
        streams = Streams(database, background, settings)
        sent_values = SentValues(database, vault, secrets, egress)
        uploads = Uploads(database, objects, settings)
        build_runner = BuildRunner(
            database,
            background,
            vault,
            uploads,
            readers,
            jobs,
            converter,
            logins,
            BuildSandboxes(database, creator, deleter),
            StepRunner(database, executor, workers, egress, guests, streams),
        )
        background.start(rotation.poll_forever())
        background.start(event_feed.poll_forever())
        try:
            yield Services(
                settings=settings,
                clock=clock,
                background=background,
                database=database,
                bucket=bucket,
                cloud=open_cloud(settings.host_groups, settings.local_group),
                kubernetes=kubernetes,
                callers=callers,
                vault=vault,
                secrets=secrets,
                worker_ca=worker_ca,
                rotation=rotation,
                host_access=HostAccess(database, bucket, Saves(database, bucket)),
                workers=workers,
                worker_identity=worker_identity,
                heartbeat_interval=HeartbeatInterval(settings.host_silence_seconds),
                egress=egress,
                scheduler=scheduler,
                launcher=launcher,
                executor=executor,
                history=history,
                creator=creator,
                batches=Batches(database, executor, scheduler, egress, sources),
                waiting_creates=WaitingCreates(
                    database, callers, sources, scheduler, dispatcher, executor
                ),
                updater=updater,
                deleter=deleter,
                pauser=pauser,
                suspender=suspender,
                resumer=resumer,
                resizer=resizer,
                mover=Mover(database, executor, workers, scheduler, clock),
                rollbacks=Rollbacks(
                    database, executor, scheduler, workers, suspender, resumer, history
                ),
                forks=Forks(database, executor, scheduler, history, egress.checks),
                checkpoints=checkpoints,
                quarantines=quarantines,
                volumes=Volumes(database, executor),
                guests=guests,
                streams=streams,
                command_log=command_log,
                history_reader=HistoryReader(database, workers, jobs, history, command_log),
                approvals=Approvals(database, vault, secrets, egress),
                credentials=Credentials(database, vault, secrets, egress),
                grants=Grants(database, vault, secrets, egress, sent_values),
                canary=Canary(database, scheduler, creator, deleter, checkpoints, guests, streams),
                uploads=uploads,
                readers=readers,
                build_runner=build_runner,
                build_submitter=BuildSubmitter(
                    database, vault, egress, uploads, readers, build_runner
                ),
                event_feed=event_feed,
                key_undoer=KeyUndoer(database, clock, executor, egress, updater, quarantines),
                load_meter=LoadMeter(database, workers),
                objective_log=objective_log,
                request_log=request_log,
            )
        finally:
            await background.cancel_all()
            await readers.close()


@asynccontextmanager
async def _open_worker_identity(
    settings: ControlSettings,
) -> AsyncIterator[tuple[WorkerIdentity, Kubernetes | None]]:
    """Yield the way to authenticate workers, and the Kubernetes client if there is a cluster."""
    if settings.worker_token_file:
        yield SharedToken(settings.worker_token_file), None
        return
    async with open_kubernetes(settings) as kubernetes:
        yield ServiceAccountToken(kubernetes, str(settings.worker_service_account)), kubernetes
