"""Boot snapshots: a template booted once at one size, from which new sandboxes are restored.

Only the `base` template, and templates that start processes, are booted. See `root_disk`.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

from cachetools import LRUCache

from fireyard.model import limits
from fireyard.model.errors import Code, GuestError, UnavailableError
from fireyard.model.gateway import GATEWAY_ADDRESS
from fireyard.model.guest_protocol.machine import MachineGrow, MachineUseGateway, MachineWarmUp
from fireyard.model.hosts import StartVmRequest, base_shape
from fireyard.model.ids import derived_id, new_id
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import TemplateVersion
from fireyard.serving import phases
from fireyard.system.files import discard_folder, is_partial, remove_tree
from fireyard.system.threads import in_thread
from fireyard.worker.agent import start_command
from fireyard.worker.agent.channel import GuestChannel
from fireyard.worker.agent.init_system import start_systemd
from fireyard.worker.agent.quiesce import refresh
from fireyard.worker.boot.queue import BOOT_SLOTS, BootQueue
from fireyard.worker.boot.root_disk import replace_root
from fireyard.worker.machines import Machines
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.cache import budget_bytes, complete_folders, touch
from fireyard.worker.storage.manifests import BaseManifest
from fireyard.worker.storage.templates import TEMPLATES_FOLDER, install_bundle
from fireyard.worker.vmm.vm import MEMORY_FILE, ROOT_DISK_FILE, Vm, VmmError

FetchDisk = Callable[[], Awaitable[Path]]
"""Returns the template's disk, downloading it if needed."""

log = logging.getLogger(__name__)

# Raise this whenever a driver's devices or a snapshot folder's files change.
_FORMAT_VERSION = 1
_SHARE_OF_DISK = 0.1
_REPORTED_SHAPES = 64
_BLOCK_BYTES = 512


class BootSnapshots:
    """Makes boot snapshots on demand, and keeps the most recently used.

    They are kept in the folder `base-snapshots`.
    """

    def __init__(self, machines: Machines, settings: WorkerSettings, egress_ca: str) -> None:
        self._egress_ca = egress_ca
        self._machines = machines
        self._settings = settings
        self._folder = settings.worker_dir / "base-snapshots" / f"v{_FORMAT_VERSION}"
        self._bundle = install_bundle(settings.guest_bundle_dir, settings.worker_dir)
        driver = machines.driver
        self._host_traits = (
            *(self._bundle.name, driver.name, driver.version, driver.snapshot_traits),
            *(machines.compatibility.cpu_model, machines.compatibility.host_kernel, egress_ca),
        )
        # Sandboxes use the uids between `first_uid` and `above`.
        above = settings.first_uid + settings.max_sandboxes + 1
        uids = [*range(above, above + BOOT_SLOTS - 1), settings.first_uid]
        self._evicting = asyncio.Lock()
        self._queue = BootQueue(settings.host_name, uids)
        self._default: Path | None = None
        self._generic: tuple[TemplateVersion, FetchDisk] | None = None
        self._shapes: LRUCache[Path, str] = LRUCache(_REPORTED_SHAPES)
        for unfinished in filter(is_partial, self._folder.glob("*")):
            remove_tree(unfinished)

    async def prepare_default(self, template: TemplateVersion, fetch_disk: FetchDisk) -> None:
        """Make the default template the generic one, and keep its default size booted."""
        self._generic = template, fetch_disk
        self._default = self._folder_for(template, template.size)
        await self.get(template, template.size, fetch_disk)

    @property
    def generic_disk(self) -> str | None:
        """The id of the disk that generic VMs boot."""
        return self._generic[0].disk_sha256 if self._generic else None

    async def get_generic_or_own(
        self,
        template: TemplateVersion,
        size: MachineSize,
        fetch_disk: FetchDisk,
        tenant: str | None,
    ) -> Path:
        """Like `get`. A template that starts no processes gets the generic snapshot of its size."""
        if self._generic and not template.needs_own_boot:
            template, fetch_disk = self._generic
            size = size.model_copy(update={"disk_mib": template.size.disk_mib})
        return await self.get(template, size, fetch_disk, tenant)

    async def replace_root(
        self, vm: Vm, channel: GuestChannel, request: StartVmRequest, disk: Path
    ) -> None:
        """Give a VM from a generic snapshot the request's disk."""
        await replace_root(self._machines, vm, channel, request, disk, self._egress_ca)

    async def get(
        self,
        template: TemplateVersion,
        size: MachineSize,
        fetch_disk: FetchDisk,
        tenant: str | None = None,
    ) -> Path:
        """Return the boot snapshot's folder, queueing a boot for `tenant` if there is none."""
        folder = self._folder_for(template, size)
        while not await touch(folder):
            disk = await fetch_disk()
            phases.end("download")
            make = partial(self._make, disk, template, size, folder)
            await self._queue.share(folder, tenant, template.needs_own_boot, make)
            phases.end("cold_boot")
        await touch(self._settings.worker_dir / TEMPLATES_FOLDER / template.disk_sha256)
        self._shapes[folder] = base_shape(template, size)
        return folder

    def shapes(self) -> list[str]:
        """List the `base_shape` of the boot snapshots that this process has used most recently."""
        return list(self._shapes.values())

    async def forget_evicted(self) -> None:
        """Drop from `shapes` the snapshots that are gone from the disk."""
        known = list(self._shapes)
        for folder in await asyncio.to_thread(lambda: [it for it in known if not it.exists()]):
            self._shapes.pop(folder, None)

    @asynccontextmanager
    async def booted_from(
        self,
        disk: Path,
        template: TemplateVersion,
        size: MachineSize,
        tenant: str | None,
    ) -> AsyncIterator[Path]:
        """Cold-boot a sandbox's own disk, and yield a snapshot that lasts for the block.

        The tenant controls both the disk and what the boot puts in memory, and no quota counts
        boot snapshots. So this snapshot has no base files, and the sandbox's first save stores all
        of its memory.
        """
        folder = self._folder / f"{new_id()}.partial"
        describe = self._manifest(new_id(), template).write
        try:
            async with (
                self._queue.slot(tenant, runs_tenant_code=True) as uid,
                self._booted(disk, template, size, uid) as (vm, channel),
            ):
                # The owner may have broken what these steps need, and still needs the files.
                with suppress(GuestError):
                    await channel.call(MachineGrow(size_bytes=size.disk_mib * limits.MIB))
                with suppress(GuestError):
                    await start_systemd(channel, template)
                    await start_command.begin(channel, template)
                await self._save(vm, channel, folder, describe)
            yield folder
        finally:
            await in_thread(partial(remove_tree, folder))

    @asynccontextmanager
    async def disposable_vm(
        self, largest_drive_bytes: int, tenant: str
    ) -> AsyncIterator[tuple[Vm, GuestChannel]]:
        """Yield a generic VM with no network, which lasts for the block."""
        if self._generic is None:
            raise UnavailableError(Code.HOST_BUSY, "The host has no `base` template yet.")
        template, fetch_disk = self._generic
        async with self._queue.slot(tenant, runs_tenant_code=True) as uid:
            drive_mib = largest_drive_bytes // limits.MIB
            vm = self._machines.locate(f"base-{new_id()}", template.size, uid, None, drive_mib)
            try:
                snapshot = await self.get(template, template.size, fetch_disk)
                channel = await self._machines.restore(vm, snapshot, as_new_sandbox=False)
                try:
                    yield vm, channel
                finally:
                    channel.close("The VM is no longer needed.")
            except VmmError as error:
                raise UnavailableError(Code.HOST_BUSY, f"A VM did not start: {error}") from error
            finally:
                await self._machines.destroy(vm.id)

    def _folder_for(self, template: TemplateVersion, size: MachineSize) -> Path:
        key = derived_id(template.boot_id, size.model_dump_json(), *self._host_traits)
        return self._folder / key

    async def _make(
        self, disk: Path, template: TemplateVersion, size: MachineSize, folder: Path, uid: int
    ) -> None:
        def describe(snapshot: Path) -> None:
            manifest = self._manifest(new_id(), template)
            manifest.set_boot_snapshot(snapshot, snapshot / MEMORY_FILE, snapshot / ROOT_DISK_FILE)

        phases.end("boot_queue")
        # Another tenant may have made this snapshot meanwhile, or the disk may have been evicted.
        if folder.exists() or not disk.exists():
            return
        log.info("making boot snapshot %s (%s)", folder.name, size)
        async with self._booted(disk, template, size, uid) as (vm, channel):
            await channel.call(MachineGrow(size_bytes=size.disk_mib * limits.MIB))
            await channel.call(
                MachineUseGateway(resolver=GATEWAY_ADDRESS, authority=self._egress_ca)
            )
            await channel.call(MachineWarmUp(user=template.user))
            await start_systemd(channel, template)
            if template.start:
                await start_command.run_until_ready(channel, template, template.start)
            await self._save(vm, channel, folder, describe)
        log.info("boot snapshot %s is ready", folder.name)
        async with self._evicting:
            await in_thread(self._evict)

    @asynccontextmanager
    async def _booted(
        self, disk: Path, template: TemplateVersion, size: MachineSize, uid: int
    ) -> AsyncIterator[tuple[Vm, GuestChannel]]:
        seconds = self._settings.boot_seconds + (limits.READY_SECONDS if template.init else 0)
        seconds += template.start.ready_seconds if template.start else 0
        vm = self._machines.locate(f"base-{new_id()}", size, uid)
        async with self._machines.booted(vm, self._bundle, disk, seconds) as channel:
            await refresh(channel)
            yield vm, channel

    async def _save(
        self, vm: Vm, channel: GuestChannel, folder: Path, describe: Callable[[Path], None]
    ) -> None:
        await self._machines.freeze_processes(channel)
        await self._machines.driver.pause(vm)
        await self._machines.snapshot(vm, None, folder, describe)

    def _manifest(self, base_id: str, template: TemplateVersion) -> BaseManifest:
        bundle, disk = self._bundle.name, template.disk_sha256
        return BaseManifest(id=base_id, guest_bundle=bundle, template_disk=disk)

    def _evict(self) -> None:
        """Remove the least recently used snapshots that exceed the budget, but never the newest.

        Any snapshot may go, because a running VM has its own links to the files.
        """
        settings = self._settings
        budget = budget_bytes(settings.boot_snapshot_cache_mib, settings.worker_dir, _SHARE_OF_DISK)
        with suppress(FileNotFoundError):  # The template cache has just evicted a snapshot too.
            others = set(complete_folders(self._folder)) - {self._default}
            newest_first = sorted(others, key=lambda folder: -folder.stat().st_mtime)
            sizes = ((it / MEMORY_FILE).stat().st_blocks * _BLOCK_BYTES for it in newest_first)
            for folder, total in [*zip(newest_first, accumulate(sizes), strict=True)][1:]:
                if total > budget:
                    remove_tree(discard_folder(folder))
