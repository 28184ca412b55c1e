"""Base snapshots: a template booted once at one size, from which every sandbox is restored."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import filterfalse
from pathlib import Path

from fireyard.model import limits
from fireyard.model.errors import Code, GuestError, UnavailableError
from fireyard.model.gateway import GATEWAY_ADDRESS
from fireyard.model.hosts import base_shape
from fireyard.model.ids import derived_id, new_id
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import Release
from fireyard.objects import open_object_store
from fireyard.system.files import discard_folder, is_partial, remove_tree
from fireyard.worker import start_command
from fireyard.worker.channel import GuestChannel
from fireyard.worker.machines import Machines, refresh
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.manifests import BaseManifest
from fireyard.worker.templates import TEMPLATES_FOLDER, fetch_disk, install_bundle
from fireyard.worker.vmm.vm import MEMORY_FILE, ROOT_DISK_FILE, Vm

log = logging.getLogger(__name__)

# Raise this whenever a driver's devices or a snapshot folder's files change.
_FORMAT_VERSION = 1
_KEPT = 16
_MAX_WAITING_BOOTS = 8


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
        # Each boot takes memory that no sandbox has reserved, and its lane's uid. A start command
        # may take minutes, so templates with none do not queue behind it.
        self._lanes = [
            (asyncio.Lock(), uid)
            for uid in (settings.first_uid, settings.first_uid + settings.max_sandboxes + 1)
        ]
        self._boots: dict[Path, asyncio.Task[None]] = {}
        self._default: Path | None = None
        self._shapes: dict[Path, str] = {}
        for partial in filter(is_partial, self._folder.glob("*")):
            remove_tree(partial)

    async def prepare_default(self, release: Release) -> None:
        """Make the snapshot that most creates need. Unusual sizes never push it out."""
        self._default = self._folder_for(release, release.size)
        await self.get(release, release.size)

    async def get(self, release: Release, size: MachineSize) -> Path:
        folder = self._folder_for(release, size)
        if folder not in self._boots and not folder.exists():
            if len(self._boots) >= _MAX_WAITING_BOOTS * (1 if release.start else 2):
                detail = f"Host {self._settings.host_name} is busy booting other sizes."
                raise UnavailableError(Code.NO_CAPACITY, detail)
            self._boots[folder] = asyncio.create_task(self._make_in_turn(release, size, folder))
        if folder in self._boots:
            await asyncio.shield(self._boots[folder])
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
        self, disk: Path, release: Release, size: MachineSize
    ) -> AsyncIterator[Path]:
        """A snapshot of one sandbox's own disk, freshly booted, that lasts for the block.

        Its memory is a new base. Its disk is the user's, and so is not part of that.
        """
        folder = self._folder / f"{new_id()}.partial"
        try:
            template = await self._template_disk(release)
            async with self._booted(disk, release, size) as (vm, channel):
                with suppress(GuestError):  # Its owner may have removed it, and needs the files.
                    await start_command.begin(channel, release)
                await self._save(vm, release, folder, base_disk=template)
            yield folder
        finally:
            await asyncio.to_thread(remove_tree, folder)

    def _folder_for(self, release: Release, size: MachineSize) -> Path:
        key = derived_id(release.boot_id, size.model_dump_json(), *self._host_traits)
        return self._folder / key

    async def _make_in_turn(self, release: Release, size: MachineSize, folder: Path) -> None:
        try:
            await self._make(release, size, folder)
            for surplus in self._discard_least_used():
                await asyncio.to_thread(remove_tree, surplus)
        finally:
            del self._boots[folder]

    async def _make(self, release: Release, size: MachineSize, folder: Path) -> None:
        log.info("booting base snapshot %s (%s)", folder.name, size)
        disk = await self._template_disk(release)
        async with self._booted(disk, release, size) as (vm, channel):
            await channel.call("machine.grow", size_bytes=size.disk_mib * limits.MIB)
            await channel.call(
                "machine.use_gateway", resolver=GATEWAY_ADDRESS, authority=self._guest_authority
            )
            await channel.call("machine.warm_up", user=release.user)
            if release.start:
                await start_command.run_until_ready(channel, release, release.start)
            await self._save(vm, release, folder, base_disk=None)
        log.info("base snapshot %s is ready", folder.name)

    @asynccontextmanager
    async def _booted(
        self, disk: Path, release: Release, size: MachineSize
    ) -> AsyncIterator[tuple[Vm, GuestChannel]]:
        lane, uid = self._lanes[release.start is not None]
        seconds = self._settings.boot_seconds + (
            release.start.ready_seconds if release.start else 0
        )
        vm = self._machines.locate(f"base-{new_id()}", size, uid)
        async with lane, self._machines.booted(vm, self._bundle, disk, seconds) as channel:
            await refresh(channel)
            yield vm, channel

    async def _save(self, vm: Vm, release: Release, folder: Path, base_disk: Path | None) -> None:
        def describe(partial: Path) -> None:
            manifest = BaseManifest(
                id=new_id(), guest_bundle=self._bundle.name, template_disk=release.disk_sha256
            )
            manifest.found_on(partial, partial / MEMORY_FILE, base_disk or partial / ROOT_DISK_FILE)

        await self._machines.driver.pause(vm)
        await self._machines.snapshot(vm, None, folder, describe)

    async def _template_disk(self, release: Release) -> Path:
        return await asyncio.to_thread(
            fetch_disk, release.disk_sha256, self._objects, self._settings.worker_dir
        )

    def _discard_least_used(self) -> list[Path]:
        """A running VM has links of its own to a snapshot's files, so any snapshot may go."""
        others = set(filterfalse(is_partial, self._folder.iterdir())) - {self._default}
        by_last_use = sorted(others, key=lambda folder: folder.stat().st_mtime)
        return list(map(discard_folder, by_last_use[:-_KEPT]))
