"""`fireyard up`."""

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
from fireyard.local.doctor import find_kvm_fault
from fireyard.local.down import stop_programs, take_down
from fireyard.local.hosts import settle_hosts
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
from fireyard.local.volume import mount_volume
from fireyard.model.connection import Connection
from fireyard.model.errors import UnavailableError
from fireyard.model.local_hosts import MAX_WORKERS, read_hosts
from fireyard.model.sandboxes import VmmName
from fireyard.model.templates import TemplateVersion
from fireyard.objects import open_object_store, put_if_absent
from fireyard.system.files import locked, write_atomically
from fireyard.system.programs import HostError


@dataclass(frozen=True)
class Wishes:
    """The options of `up`. What is None stays as at the last start. For `vmm`, None is `auto`."""

    port: int | None
    workers: int | None
    vmm: VmmName | None
    unset: Sequence[str] = ()
    """Saved settings to return to their defaults."""
    restart: bool = False


@dataclass(frozen=True)
class Started:
    config: LocalConfig
    was_already_up: bool = False
    why_not_firecracker: str | None = None


def bring_up(
    data: DataDir, wishes: Wishes, progress: Progress, tell: Callable[[str], None]
) -> Started:
    """Start the platform with its saved settings and those in the environment, and save both."""
    for folder in (data.root, data.logs, data.pid_files, data.objects):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(data.lock):
        earlier, watchdog = data.read_config(), programs.watchdog(data)
        is_up = watchdog.is_running()
        in_use = settings_among(watchdog.read_environment()) if is_up else {}
        # A platform that is running without a settings file has its settings only in memory.
        saved = in_use if is_up and not data.settings_file.exists() else read_saved_settings(data)
        variables = combine_settings(saved, settings_among(os.environ), wishes.unset)
        settings = load_local_settings(variables)
        for message in describe_unknown_settings():
            tell(f"Warning: {message}")
        if earlier:
            _require_same_storage(data, earlier, settings)
        if earlier and is_up and not wishes.restart:
            _require_no_change(earlier, wishes, changed_settings(in_use, settings_among(variables)))
            save_settings(data, variables)
            return Started(earlier, was_already_up=True)
        if variables:
            tell(f"Settings: {', '.join(sorted(variables))}.")
        try:
            stop_programs(data)
            started = _Start(data, wishes, earlier, settings, progress).run()
        except BaseException:
            take_down(data, save_sandboxes=True)
            if is_up:
                tell("The platform is down. `fireyard up` starts it with its previous settings.")
            raise
        save_settings(data, variables)
        return started


def _require_no_change(running: LocalConfig, wishes: Wishes, changed: list[str]) -> None:
    options = [
        f"--{name} (it is {getattr(running, name)})"
        for name in ("port", "workers", "vmm")
        if getattr(wishes, name) not in (None, getattr(running, name))
    ]
    if options or changed:
        raise HostError(
            f"Fireyard is running with a different value of {', '.join(options + changed)}. "
            "Nothing was changed. To apply the change, repeat the command with --restart; "
            "sandboxes keep running."
        )


def _require_same_storage(data: DataDir, earlier: LocalConfig, settings: LocalSettings) -> None:
    """Reject settings that would separate the platform from its objects or its database."""
    if settings.object_store != earlier.bucket:
        advice = f"Set it to {earlier.bucket}." if earlier.bucket else "Unset it."
        raise HostError(
            f"This platform's objects are in {earlier.bucket or data.objects}, so "
            f"FIREYARD_OBJECT_STORE cannot change. {advice}"
        )
    if earlier.database_url and not settings.database_url and not Postgres(data).exists():
        raise HostError(
            "FIREYARD_DATABASE_URL cannot be unset, because this platform has no database of its "
            "own. Set it to the database that holds the platform's data."
        )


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
        bucket = self.settings.object_store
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
            database_url=self.settings.database_url,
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

    def _choose_vmm(
        self, config: LocalConfig, cache: BuildCache, base: TemplateVersion
    ) -> VmmChoice:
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

    def _seed(self, config: LocalConfig, base: TemplateVersion) -> str:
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
