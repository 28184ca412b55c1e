"""Base snapshots: a template booted once at one size, from which every sandbox is restored."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import filterfalse
from pathlib import Path

from fireyard.model import limits
from fireyard.model.errors import GuestError
from fireyard.model.gateway import GATEWAY_ADDRESS
from fireyard.model.hosts import base_shape
from fireyard.model.ids import derived_id, new_id
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import TemplateVersion
from fireyard.objects import open_object_store
from fireyard.system.files import discard_folder, is_partial, make_sparse_file, remove_tree
from fireyard.system.threads import in_thread
from fireyard.worker import start_command
from fireyard.worker.boot_queue import BOOT_SLOTS, BootQueue
from fireyard.worker.channel import GuestChannel
from fireyard.worker.machines import Machines
from fireyard.worker.quiesce import refresh
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.manifests import BaseManifest
from fireyard.worker.templates import TEMPLATES_FOLDER, fetch_disk, install_bundle
from fireyard.worker.vmm.vm import BASE_DISK_FILE, BASE_MEMORY_FILE, MEMORY_FILE, ROOT_DISK_FILE, Vm

log = logging.getLogger(__name__)

# Raise this whenever a driver's devices or a snapshot folder's files change.
_FORMAT_VERSION = 1
_KEPT = 16


class BaseSnapshots:
    def __init__(self, machines: Machines, settings: WorkerSettings, guest_authority: str) -> None:
        self._guest_authority = guest_authority
        self._machines = machines
        self._settings = settings
        self._folder = settings.worker_dir / "base-snapshots" / f"v{_FORMAT_VERSION}"
        self._objects = open_object_store(settings.object_store)
        self._bundle = install_bundle(settings.guest_bundle_dir, settings.worker_dir)
        driver = machines.driver
        self._host_traits = (
            *(self._bundle.name, driver.name, driver.version, driver.snapshot_traits),
            *(machines.loads.cpu_model, machines.loads.host_kernel, guest_authority),
        )
        # Sandboxes use the uids in between.
        above = settings.first_uid + settings.max_sandboxes + 1
        uids = [*range(above, above + BOOT_SLOTS - 1), settings.first_uid]
        self._queue = BootQueue(settings.host_name, uids)
        self._default: Path | None = None
        self._shapes: dict[Path, str] = {}
        for unfinished in filter(is_partial, self._folder.glob("*")):
            remove_tree(unfinished)

    async def prepare_default(self, release: TemplateVersion) -> None:
        """Make the snapshot that most creates need. Unusual sizes never push it out."""
        self._default = self._folder_for(release, release.size)
        await self.get(release, release.size)

    async def get(
        self,
        release: TemplateVersion,
        size: MachineSize,
        tenant: str | None = None,
        fetch_template: Callable[[], Awaitable[Path]] | None = None,
    ) -> Path:
        """Return the base's folder, booting the template in the tenant's turn if need be.

        `fetch_template` lets the template's download wait for the tenant's turn too.
        """
        folder = self._folder_for(release, size)
        while not folder.exists():
            disk = await (fetch_template() if fetch_template else self._template_disk(release))
            make = partial(self._make, disk, release, size, folder)
            await self._queue.share(folder, tenant, release.start is not None, make)
        os.utime(folder)
        with suppress(FileNotFoundError):  # For its template, too, this counts as a use.
            os.utime(self._settings.worker_dir / TEMPLATES_FOLDER / release.disk_sha256)
        self._shapes[folder] = base_shape(release, size)
        return folder

    def shapes(self) -> list[str]:
        """Those that it still has, of all that this process has been asked for."""
        self._shapes = {folder: shape for folder, shape in self._shapes.items() if folder.exists()}
        return list(self._shapes.values())

    @asynccontextmanager
    async def booted_from(
        self,
        disk: Path,
        template: Path,
        release: TemplateVersion,
        size: MachineSize,
        tenant: str | None,
    ) -> AsyncIterator[Path]:
        """Yield a snapshot of one sandbox's own disk, freshly booted, that lasts for the block.

        The tenant controls both the disk and what the boot puts in memory, and no quota counts
        bases. So the base is the template's disk with empty memory, and the rest is stored with
        each of the sandbox's snapshots. All hosts make the same such base, under the same id.
        """
        folder = self._folder / f"{new_id()}.partial"
        base_id = derived_id("empty", self._bundle.name, release.disk_sha256, str(size.memory_mib))

        def describe(snapshot: Path) -> None:
            make_sparse_file(snapshot / BASE_MEMORY_FILE, size.memory_mib * limits.MIB)
            os.link(template, snapshot / BASE_DISK_FILE)
            self._manifest(base_id, release).write(snapshot)

        try:
            async with (
                self._queue.slot(tenant, runs_tenant_code=True) as uid,
                self._booted(disk, release, size, uid) as (vm, channel),
            ):
                with suppress(GuestError):  # Its owner may have removed it, and needs the files.
                    await start_command.begin(channel, release)
                await self._save(vm, channel, folder, describe)
            yield folder
        finally:
            await in_thread(partial(remove_tree, folder))

    def _folder_for(self, release: TemplateVersion, size: MachineSize) -> Path:
        key = derived_id(release.boot_id, size.model_dump_json(), *self._host_traits)
        return self._folder / key

    async def _make(
        self, disk: Path, release: TemplateVersion, size: MachineSize, folder: Path, uid: int
    ) -> None:
        def describe(snapshot: Path) -> None:
            manifest = self._manifest(new_id(), release)
            manifest.found_on(snapshot, snapshot / MEMORY_FILE, snapshot / ROOT_DISK_FILE)

        # Another tenant may have booted this base meanwhile, or the template may have been evicted.
        if folder.exists() or not disk.exists():
            return
        log.info("booting base snapshot %s (%s)", folder.name, size)
        async with self._booted(disk, release, size, uid) as (vm, channel):
            await channel.call("machine.grow", size_bytes=size.disk_mib * limits.MIB)
            await channel.call(
                "machine.use_gateway", resolver=GATEWAY_ADDRESS, authority=self._guest_authority
            )
            await channel.call("machine.warm_up", user=release.user)
            if release.start:
                await start_command.run_until_ready(channel, release, release.start)
            await self._save(vm, channel, folder, describe)
        log.info("base snapshot %s is ready", folder.name)
        for surplus in self._discard_least_used():
            await asyncio.to_thread(remove_tree, surplus)

    @asynccontextmanager
    async def _booted(
        self, disk: Path, release: TemplateVersion, size: MachineSize, uid: int
    ) -> AsyncIterator[tuple[Vm, GuestChannel]]:
        seconds = self._settings.boot_seconds + (
            release.start.ready_seconds if release.start else 0
        )
        vm = self._machines.locate(f"base-{new_id()}", size, uid)
        async with self._machines.booted(vm, self._bundle, disk, seconds) as channel:
            await refresh(channel)
            yield vm, channel

    async def _save(
        self, vm: Vm, channel: GuestChannel, folder: Path, describe: Callable[[Path], None]
    ) -> None:
        await self._machines.freeze(channel)
        await self._machines.driver.pause(vm)
        await self._machines.snapshot(vm, None, folder, describe)

    async def _template_disk(self, release: TemplateVersion) -> Path:
        return await asyncio.to_thread(
            fetch_disk, release.disk_sha256, self._objects, self._settings.worker_dir
        )

    def _manifest(self, base_id: str, release: TemplateVersion) -> BaseManifest:
        bundle, disk = self._bundle.name, release.disk_sha256
        return BaseManifest(id=base_id, guest_bundle=bundle, template_disk=disk)

    def _discard_least_used(self) -> list[Path]:
        """A running VM has links of its own to a snapshot's files, so any snapshot may go."""
        others = set(filterfalse(is_partial, self._folder.iterdir())) - {self._default}
        by_last_use = sorted(others, key=lambda folder: folder.stat().st_mtime)
        return list(map(discard_folder, by_last_use[:-_KEPT]))
