"""`fireyard up`: starts the database, the control plane, the workers and the gateways."""

import asyncio
import os
import secrets
import socket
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
from fireyard.local.data_disk import mount_data_disk
from fireyard.local.doctor import find_kvm_problem
from fireyard.local.down import stop_services, take_down
from fireyard.local.hosts import reconcile_hosts
from fireyard.local.layout import DataDir, LocalConfig
from fireyard.local.postgres import Postgres
from fireyard.local.saved_settings import read_saved_settings, save_settings
from fireyard.local.seed import seed, wait_for_database
from fireyard.local.settings import (
    LocalSettings,
    changed_settings,
    combine_settings,
    describe_unknown_settings,
    load_local_settings,
    settings_among,
)
from fireyard.local.vmm_choice import VmmChoice, choose_vmm
from fireyard.model.connection import Connection
from fireyard.model.errors import UnavailableError
from fireyard.model.local_hosts import MAX_WORKERS, read_hosts
from fireyard.model.sandboxes import VmmName
from fireyard.model.templates import BuiltTemplate
from fireyard.objects import open_object_store
from fireyard.system.files import locked, write_atomically
from fireyard.system.programs import HostError


@dataclass(frozen=True)
class Wishes:
    """The options of `up`. None keeps the value of the last start, but for `vmm` means `auto`."""

    port: int | None
    workers: int | None
    vmm: VmmName | None
    unset: Sequence[str] = ()
    """Saved settings to return to their defaults."""
    restart: bool = False


@dataclass(frozen=True)
class Started:
    """The outcome of `up`, for the CLI to report."""

    config: LocalConfig
    was_already_up: bool = False
    why_not_firecracker: str | None = None


def bring_up(
    data: DataDir, options: Wishes, progress: Progress, tell: Callable[[str], None]
) -> Started:
    """Start the platform with its saved settings and those in the environment, and save both."""
    for folder in (data.root, data.logs, data.pid_files, data.objects):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(data.lock):
        previous, watchdog = data.read_config(), programs.watchdog(data)
        is_up = watchdog.is_running()
        in_use = settings_among(watchdog.read_environment()) if is_up else {}
        # A platform that is running without a settings file has its settings only in memory.
        saved = in_use if is_up and not data.settings_file.exists() else read_saved_settings(data)
        variables = combine_settings(saved, settings_among(os.environ), options.unset)
        settings = load_local_settings(variables)
        for message in describe_unknown_settings():
            tell(f"Warning: {message}")
        if previous:
            _require_same_storage(data, previous, settings)
        if previous and is_up and not options.restart:
            _require_no_change(
                previous, options, changed_settings(in_use, settings_among(variables))
            )
            save_settings(data, variables)
            return Started(previous, was_already_up=True)
        if variables:
            tell(f"Settings: {', '.join(sorted(variables))}.")
        try:
            stop_services(data)
            started = _Startup(data, options, previous, settings, progress).run()
        except BaseException:
            take_down(data, save_sandboxes=True)
            if is_up:
                tell("The platform is down. `fireyard up` starts it with its previous settings.")
            raise
        save_settings(data, variables)
        return started


def _require_no_change(running: LocalConfig, options: Wishes, changed: list[str]) -> None:
    flags = [
        f"--{name} (it is {getattr(running, name)})"
        for name in ("port", "workers", "vmm")
        if getattr(options, name) not in (None, getattr(running, name))
    ]
    if flags or changed:
        raise HostError(
            f"Fireyard is running with a different value of {', '.join(flags + changed)}. "
            "Nothing was changed. To apply the change, repeat the command with --restart; "
            "sandboxes keep running."
        )


def _require_same_storage(data: DataDir, previous: LocalConfig, settings: LocalSettings) -> None:
    """Reject settings that would separate the platform from its objects or its database."""
    if settings.object_store != previous.bucket:
        advice = (
            f"Set it to {previous.bucket}, then run `fireyard up` again."
            if previous.bucket
            else "Remove it from the environment, then run `fireyard up` again."
        )
        raise HostError(
            f"This platform's objects are in {previous.bucket or data.objects}, so "
            f"FIREYARD_OBJECT_STORE cannot change. {advice}"
        )
    if previous.database_url and not settings.database_url and not Postgres(data).exists():
        raise HostError(
            "FIREYARD_DATABASE_URL cannot be unset, because this platform has no database of its "
            "own. Set it to the database that holds the platform's data."
        )


@dataclass(frozen=True)
class _Startup:
    data: DataDir
    options: Wishes
    previous: LocalConfig | None
    settings: LocalSettings
    progress: Progress

    def run(self) -> Started:
        data, previous = self.data, self.previous
        port = self.options.port or (previous.port if previous else self.settings.port)
        _require_free(port)
        cache = BuildCache(default_cache_dir().resolve(), self.progress)
        bundle, template = guest_bundle(cache), base_template(cache)
        bucket = self.settings.object_store
        with self.progress("Preparing the data disk"):
            mount_data_disk(data, self.settings.volume_gib)
        config = LocalConfig(
            port=port,
            workers=self.options.workers or (previous.workers if previous else 1),
            max_workers=self.settings.max_workers,
            vmm="firecracker",
            firecracker_dir=None,
            guest_bundle_dir=bundle,
            bucket=bucket,
            database_url=self.settings.database_url,
        )
        choice = self._choose_vmm(config, cache, template)
        reconcile_hosts(data, config, previous)
        config = config.model_copy(
            update={"vmm": choice.vmm, "firecracker_dir": choice.firecracker_dir}
        )
        with self.progress("Preparing PostgreSQL"):
            connection = Connection(url=config.url, api_key=self._seed(config, template))
        data.write_config(config)
        data.write_connection(connection)
        with self.progress(f"Starting the control plane and {config.workers} worker(s)"):
            self._start_servers(config, connection)
        return Started(config, why_not_firecracker=choice.why_not_firecracker)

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

        in_use = self._vmm_of_existing_sandboxes()
        return choose_vmm(in_use or self.options.vmm, find_kvm_problem, get_firecracker, boot_once)

    def _vmm_of_existing_sandboxes(self) -> VmmName | None:
        """Return the VMM that existing sandboxes need. Raise HostError if --vmm names another."""
        if self.previous is None or not any(map(self.data.has_vms, range(1, MAX_WORKERS + 1))):
            return None
        if self.options.vmm not in (None, self.previous.vmm):
            advice = "Run `fireyard up` without --vmm, and delete those sandboxes first."
            raise HostError(f"There are sandboxes that only {self.previous.vmm} can run. {advice}")
        return self.previous.vmm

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
        previous = Connection.read(self.data.root)
        objects = open_object_store(config.bucket or str(self.data.objects))
        return asyncio.run(seed(url, objects, template, previous.api_key if previous else None))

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
        raise HostError(f"Port {port} is in use. Run `fireyard up --port OTHER_PORT`.") from error
