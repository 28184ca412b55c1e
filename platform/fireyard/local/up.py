"""`fireyard up`."""

import asyncio
import os
import secrets
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat

from fireyard.client import Client
from fireyard.control.settings import ControlTuning
from fireyard.gateway.settings import EgressNetwork, GatewayTuning
from fireyard.images.bundle import guest_bundle
from fireyard.images.cache import BuildCache, Progress, default_cache_dir
from fireyard.images.firecracker import firecracker_release
from fireyard.images.pins import pins
from fireyard.images.template import base_template
from fireyard.local import programs
from fireyard.local.doctor import find_kvm_fault
from fireyard.local.down import stop_programs, take_down
from fireyard.local.hosts import settle_hosts
from fireyard.local.layout import UIDS_PER_WORKER, DataDir, LocalConfig
from fireyard.local.postgres import Postgres
from fireyard.local.seed import seed, wait_for_database
from fireyard.local.vmm_choice import VmmChoice, choose_vmm
from fireyard.local.volume import MIN_VOLUME_GIB, mount_volume
from fireyard.model.connection import DEFAULT_PORT, Connection
from fireyard.model.errors import UnavailableError
from fireyard.model.local_hosts import MAX_WORKERS, read_hosts
from fireyard.model.sandboxes import VmmName
from fireyard.model.templates import Release
from fireyard.objects import open_object_store, put_if_absent
from fireyard.system.files import locked, write_atomically
from fireyard.system.programs import HostError
from fireyard.worker.settings import Registries, WorkerTuning


class LocalSettings(ControlTuning, WorkerTuning, Registries, GatewayTuning, EgressNetwork):
    """Includes the programs' own settings, so that a wrong one is refused at once."""

    port: int = DEFAULT_PORT
    database_url: str | None = None
    firecracker_dir: Path | None = None
    object_store: Annotated[str, Field(pattern=r"^s3://[^/]+/?$")] | None = None
    secrets_prefix: str | None = None
    metrics_port: Annotated[int, Field(ge=1, le=65_535 - 2 * MAX_WORKERS)] | None = None
    volume_gib: Annotated[int, Field(ge=MIN_VOLUME_GIB)] = 256
    start_seconds: PositiveFloat = 120
    max_workers: Annotated[int, Field(ge=0, le=MAX_WORKERS)] = 0
    max_sandboxes: Annotated[int, Field(ge=1, lt=UIDS_PER_WORKER)] = 1000


@dataclass(frozen=True)
class Wishes:
    """What is None stays as it was at the last start. For `vmm`, None is `auto`."""

    port: int | None
    workers: int | None
    vmm: VmmName | None


@dataclass(frozen=True)
class Started:
    config: LocalConfig
    was_already_up: bool = False
    why_not_firecracker: str | None = None


def bring_up(data: DataDir, wishes: Wishes, progress: Progress) -> Started:
    settings = LocalSettings.load()
    if settings.egress_ca_file:  # The programs start in another folder.
        os.environ["FIREYARD_EGRESS_CA_FILE"] = str(settings.egress_ca_file)
    for folder in (data.root, data.logs, data.pid_files, data.objects):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(data.lock):
        earlier = data.read_config()
        if earlier and programs.watchdog(data).is_running():
            _require_same_wishes(earlier, wishes)
            return Started(earlier, was_already_up=True)
        try:
            stop_programs(data)
            return _Start(data, wishes, earlier, settings, progress).run()
        except BaseException:
            take_down(data, save_sandboxes=True)
            raise


def _require_same_wishes(running: LocalConfig, wishes: Wishes) -> None:
    for name, wish in vars(wishes).items():
        if wish not in (None, actual := getattr(running, name)):
            raise HostError(f"It is already up with --{name} {actual}. Run `fireyard down` first.")


@dataclass(frozen=True)
class _Start:
    data: DataDir
    wishes: Wishes
    earlier: LocalConfig | None
    settings: LocalSettings
    progress: Progress

    def run(self) -> Started:
        data, earlier = self.data, self.earlier
        port = self.wishes.port or (earlier.port if earlier else self.settings.port)
        _require_free(port)
        cache = BuildCache(default_cache_dir().resolve(), self.progress)
        bundle, base = guest_bundle(cache), base_template(cache)
        bucket = self._choose_bucket()
        object_store = bucket or str(data.objects)
        with self.progress("Preparing the btrfs volume"):
            mount_volume(data, self.settings.volume_gib)
            put_if_absent(open_object_store(object_store), base.release.disk_object, base.disk)
        config = LocalConfig(
            port=port,
            workers=self.wishes.workers or (earlier.workers if earlier else 1),
            max_workers=self.settings.max_workers,
            vmm="firecracker",
            firecracker_dir=None,
            guest_bundle_dir=bundle,
            bucket=bucket,
            database_url=self.settings.database_url or (earlier.database_url if earlier else None),
        )
        choice = self._choose_vmm(config, cache, base.release)
        settle_hosts(data, config, earlier)
        config = config.model_copy(
            update={"vmm": choice.vmm, "firecracker_dir": choice.firecracker_dir}
        )
        with self.progress("Preparing PostgreSQL"):
            connection = Connection(url=config.url, api_key=self._seed(config, base.release))
        data.write_config(config)
        data.write_connection(connection)
        with self.progress(f"Starting control and {config.workers} worker(s)"):
            self._start_servers(config, connection)
        return Started(config, why_not_firecracker=choice.why_not_firecracker)

    def _choose_bucket(self) -> str | None:
        asked = self.settings.object_store
        if self.earlier and asked not in (None, self.earlier.bucket):
            used = self.earlier.bucket or self.data.objects
            raise HostError(f"This platform's objects are in {used}. Unset FIREYARD_OBJECT_STORE.")
        return self.earlier.bucket if self.earlier else asked

    def _choose_vmm(self, config: LocalConfig, cache: BuildCache, base: Release) -> VmmChoice:
        def get_firecracker() -> Path:
            if self.settings.firecracker_dir:
                return self.settings.firecracker_dir.resolve()
            return firecracker_release(cache, pins().firecracker)

        def boot_once(folder: Path) -> None:
            trial = config.model_copy(update={"firecracker_dir": folder})
            with self.progress("Trying a boot under Firecracker"):
                worker = programs.worker(self.data, trial, 1)
                programs.run_worker_action(worker, "probe", base.model_dump_json())

        in_use = self._vmm_of_existing_sandboxes()
        return choose_vmm(in_use or self.wishes.vmm, find_kvm_fault, get_firecracker, boot_once)

    def _vmm_of_existing_sandboxes(self) -> VmmName | None:
        """Refuse a change that would strand a sandbox."""
        if self.earlier is None or not any(map(self.data.has_vms, range(1, MAX_WORKERS + 1))):
            return None
        if self.wishes.vmm not in (None, self.earlier.vmm):
            advice = "Start it as before and delete them first."
            raise HostError(f"There are sandboxes that only {self.earlier.vmm} can run. {advice}")
        return self.earlier.vmm

    def _seed(self, config: LocalConfig, base: Release) -> str:
        url = programs.database_url(self.data, config)
        if config.database_url:
            asyncio.run(wait_for_database(url, seconds=0, check_server=lambda: None))
        else:
            postgres = Postgres(self.data)
            postgres.prepare()
            server = postgres.service()
            server.start()
            asyncio.run(wait_for_database(url, self.settings.start_seconds, server.require_running))
        earlier = Connection.read(self.data.root)
        return asyncio.run(seed(url, base, earlier.api_key if earlier else None))

    def _start_servers(self, config: LocalConfig, connection: Connection) -> None:
        write_atomically(self.data.worker_token, secrets.token_hex(32))
        if not self.data.master_key.exists():
            write_atomically(self.data.master_key, secrets.token_hex(32))
        servers = programs.servers(self.data, config)
        for server in servers:
            server.start()
        client = Client(connection.url, connection.api_key, retry_seconds=0)
        deadline = time.monotonic() + self.settings.start_seconds
        workers = len(read_hosts(self.data.hosts))
        while time.monotonic() < deadline:
            for server in servers:
                server.require_running()
            with suppress(UnavailableError):
                if sum(h.is_ready and h.has_gateway for h in client.list_hosts()) >= workers:
                    programs.watchdog(self.data).start()
                    return
            time.sleep(0.1)
        raise HostError(
            f"The workers were not ready within {self.settings.start_seconds:g} seconds "
            f"(FIREYARD_START_SECONDS). Their logs are in {self.data.logs}."
        )


def _require_free(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise HostError(f"Port {port} is in use. Choose another with --port.") from error
