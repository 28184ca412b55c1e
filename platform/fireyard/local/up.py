"""`fireyard up`: starts the database, the control plane, the workers and the gateways."""

import asyncio
import errno
import os
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fireyard.client import Client
from fireyard.images.bundle import guest_bundle
from fireyard.images.cache import BuildCache, Progress, default_cache_dir
from fireyard.images.firecracker import firecracker_release
from fireyard.images.pins import pins
from fireyard.images.template import base_template
from fireyard.local import programs
from fireyard.local.config import find_pending_settings, read_current_settings
from fireyard.local.data_disk import mount_data_disk
from fireyard.local.doctor import find_kvm_problem
from fireyard.local.down import stop_services, take_down
from fireyard.local.hosts import reconcile_hosts
from fireyard.local.layout import DataDir, LocalConfig
from fireyard.local.postgres import Postgres
from fireyard.local.preflight import (
    check_settings,
    find_required_vmm,
    read_own_certificate,
    require_complete_data,
    require_no_earlier_data,
)
from fireyard.local.public_access import PublicAccess
from fireyard.local.saved_settings import save_settings
from fireyard.local.seed import has_schema, seed, wait_for_database
from fireyard.local.server_certificate import ensure_generated_certificate, install_own_certificate
from fireyard.local.settings import (
    LocalSettings,
    combine_settings,
    describe_unknown_saved_settings,
    describe_unknown_settings,
    load_local_settings,
    settings_among,
)
from fireyard.local.vmm_choice import VmmChoice, choose_vmm
from fireyard.model.connection import Connection
from fireyard.model.errors import UnavailableError
from fireyard.model.local_hosts import read_hosts
from fireyard.model.plurals import counted
from fireyard.model.templates import BuiltTemplate
from fireyard.objects import open_object_store
from fireyard.serving.process import listen
from fireyard.system.files import locked, write_atomically
from fireyard.system.programs import HostError


@dataclass(frozen=True)
class Started:
    """The outcome of `up`, for the CLI to report."""

    config: LocalConfig
    was_already_up: bool = False
    why_not_firecracker: str | None = None


def bring_up(
    data: DataDir,
    unset: Sequence[str],
    restart: bool,
    progress: Progress,
    tell: Callable[[str], None],
) -> Started:
    """Start the platform with its saved settings and those in the environment, and save both.

    `unset` names the saved settings to return to their defaults.
    """
    for folder in (data.root, data.logs, data.pid_files, data.objects):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(data.lock):
        previous, is_up = data.read_config(), programs.watchdog(data).is_running()
        variables = combine_settings(read_current_settings(data), settings_among(os.environ), unset)
        unknown = describe_unknown_settings() + describe_unknown_saved_settings(variables)
        settings = load_local_settings(variables)
        for message in [*unknown, *check_settings(data, settings)]:
            tell(f"Warning: {message}")
        require_complete_data(data, settings)
        if previous and is_up and not restart:
            if changed := find_pending_settings(data, variables):
                raise HostError(
                    f"Fireyard is running with a different value of {', '.join(changed)}. "
                    "Nothing was changed. To apply the change, repeat the command with --restart; "
                    "sandboxes keep running."
                )
            save_settings(data, variables)
            return Started(previous, was_already_up=True)
        if variables:
            tell(f"Settings: {', '.join(sorted(variables))}.")
        try:
            stop_services(data)
            started = _Startup(data, previous, settings, progress, tell).run()
        except BaseException:
            take_down(data, save_sandboxes=True)
            if is_up:
                tell("The platform is down. `fireyard up` starts it with its saved settings.")
            raise
        save_settings(data, variables)
        return started


@dataclass(frozen=True)
class _Startup:
    data: DataDir
    previous: LocalConfig | None
    settings: LocalSettings
    progress: Progress
    tell: Callable[[str], None]

    def run(self) -> Started:
        data, settings = self.data, self.settings
        public = settings.public_access()
        _require_free("127.0.0.1", settings.port, "port")
        if public and public.listener:
            _require_free(public.listener.address, public.listener.port, "listen")
        cache = BuildCache(default_cache_dir().resolve(), self.progress)
        bundle, template = guest_bundle(cache), base_template(cache)
        with self.progress("Preparing the data disk"):
            mount_data_disk(data, settings.volume_gib)
        config = LocalConfig(
            port=settings.port,
            workers=settings.workers,
            max_workers=settings.max_workers,
            vmm="firecracker",
            firecracker_dir=None,
            guest_bundle_dir=bundle,
            bucket=settings.object_store,
            database_url=settings.database_url,
            public=public,
        )
        choice = self._choose_vmm(config, cache, template)
        reconcile_hosts(data, config, self.previous)
        with self.progress("Preparing PostgreSQL"):
            connection = Connection(url=config.url, api_key=self._seed(config, template))
        if not data.master_key.exists():
            write_atomically(data.master_key, secrets.token_hex(32))
        config = config.model_copy(
            update={
                "vmm": choice.vmm,
                "firecracker_dir": choice.firecracker_dir,
                "tls_dir": self._prepare_tls(public) if public and public.listener else None,
            }
        )
        data.write_config(config)
        data.write_connection(connection)
        with self.progress(f"Starting the control plane and {counted(config.workers, 'worker')}"):
            self._start_servers(config, connection)
        return Started(config, why_not_firecracker=choice.why_not_firecracker)

    def _prepare_tls(self, public: PublicAccess) -> Path:
        if own := read_own_certificate(self.settings):
            return install_own_certificate(self.data, own)
        if ensure_generated_certificate(self.data, public.certificate_names):
            self.tell(f"Generated a new CA. Every client needs a copy of {self.data.generated_ca}.")
        return self.data.generated_ca.parent

    def _choose_vmm(
        self, config: LocalConfig, cache: BuildCache, template: BuiltTemplate
    ) -> VmmChoice:
        def get_firecracker() -> Path:
            if self.settings.firecracker_dir:
                return self.settings.firecracker_dir.resolve()
            return firecracker_release(cache, pins().firecracker)

        def boot_once(folder: Path) -> None:
            probe_config = config.model_copy(update={"firecracker_dir": folder})
            with self.progress("Testing that Firecracker can boot a VM"):
                worker = programs.worker(self.data, probe_config, 1)
                programs.run_worker_action(worker, "probe", str(template.disk.parent))

        return choose_vmm(
            find_required_vmm(self.data, self.settings),
            find_kvm_problem,
            get_firecracker,
            boot_once,
            self.settings.may_fall_back_to_qemu(),
        )

    def _seed(self, config: LocalConfig, template: BuiltTemplate) -> str:
        url = programs.database_url(self.data, config)
        if config.database_url:
            asyncio.run(wait_for_database(url, seconds=0, check_server=lambda: None))
        else:
            postgres = Postgres(self.data)
            postgres.prepare()
            server = postgres.service()
            server.start()
            asyncio.run(wait_for_database(url, self.settings.start_seconds, server.require_running))
        if not asyncio.run(has_schema(url)):
            require_no_earlier_data(self.data, "The database is empty")
        previous = Connection.read(self.data.root)
        objects = open_object_store(config.bucket or str(self.data.objects))
        return asyncio.run(seed(url, objects, template, previous.api_key if previous else None))

    def _start_servers(self, config: LocalConfig, connection: Connection) -> None:
        write_atomically(self.data.worker_token, secrets.token_hex(32))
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


def _require_free(address: str, port: int, setting: str) -> None:
    try:
        listen(address, port).close()
    except OSError as error:
        problem = (
            f"Port {port} is in use"
            if error.errno == errno.EADDRINUSE
            else f"Cannot listen on {address}, port {port}: {os.strerror(error.errno or 0)}"
        )
        raise HostError(
            f"{problem}. Give another value with `fireyard up --{setting}` or "
            f"`fireyard config set {setting}=VALUE`."
        ) from error
