"""The sandboxes on this host: who is admitted, and whose orders still count."""

import asyncio
import logging
import shutil
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from pydantic import ValidationError

from fireyard.model import limits
from fireyard.model.errors import Code, ConflictError, UnavailableError
from fireyard.model.gateway import EgressSettings
from fireyard.model.hosts import POOLED_GENERATION, HeartbeatResponse, StartVmRequest, VmReport
from fireyard.model.snapshots import Captured, CaptureLeftDisk, CaptureRequest
from fireyard.model.volumes import Versions
from fireyard.system.btrfs import Volume
from fireyard.system.hardware import boot_id, default_memory_mib
from fireyard.system.programs import HostError
from fireyard.system.threads import in_thread
from fireyard.worker.gateway_link import GatewayLink
from fireyard.worker.machines import Machines
from fireyard.worker.metrics import SNAPSHOT_SECONDS
from fireyard.worker.origins import Origins
from fireyard.worker.pressure import Budget
from fireyard.worker.records import VmRecord
from fireyard.worker.sandbox import HostedSandbox
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage import left_disk
from fireyard.worker.storage.manifests import SnapshotManifest
from fireyard.worker.storage.snapshots import Snapshots
from fireyard.worker.template_cache import TemplateCache
from fireyard.worker.vmm import drives
from fireyard.worker.vmm.vm import VmmError
from fireyard.worker.watch import UsageWatch

log = logging.getLogger(__name__)

_REMEMBERED_REMOVALS = 10_000
_CONCURRENT_SNAPSHOTS = 4


class Host:
    def __init__(self, machines: Machines, gateway: GatewayLink, settings: WorkerSettings) -> None:
        self.gateway = gateway
        self.snapshots = Snapshots(settings)
        self.templates = TemplateCache(settings)
        real_mib = settings.host_memory_mib or default_memory_mib()
        self.memory_mib = int(real_mib * settings.memory_overcommit)
        self._machines = machines
        self._settings = settings
        self._sandboxes: dict[str, HostedSandbox] = {}
        self._origins: dict[str, Origins] = {}
        self._volume = Volume(settings.worker_dir)
        budget = Budget(real_mib, self.memory_mib > real_mib, settings.disk_reserve_mib)
        self.watch = UsageWatch(self._sandboxes, self._volume, budget)
        # An order to create may arrive after the order to remove, and must not bring it back.
        self._removed: OrderedDict[str, int] = OrderedDict()
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._snapshotting = asyncio.Semaphore(_CONCURRENT_SNAPSHOTS)

    async def adopt(self, resume_parked: bool = True) -> None:
        """Take over what an earlier worker left."""
        for vm_id in self._machines.ids_on_disk():
            try:
                record = VmRecord.read(self._machines.folder_of(vm_id))
            except FileNotFoundError:
                log.info("removing %s, which never finished starting", vm_id)
                await self._machines.destroy(vm_id)
            except ValidationError:
                log.exception("not adopting %s: its record is unreadable", vm_id)
            else:
                if resume_parked or record.status != "parked":
                    self._sandboxes[vm_id] = self._hold(vm_id, record)

        async def adopt_one(sandbox: HostedSandbox) -> None:
            async with self._snapshotting:
                await sandbox.adopt()

        await asyncio.gather(*map(adopt_one, self._sandboxes.values()))

    async def park_all(self) -> list[str]:
        """Park every running VM, and return a line about each that could not be."""

        async def park_one(sandbox_id: str) -> str | None:
            sandbox = self._sandboxes[sandbox_id]
            is_pooled = sandbox.record.is_spare and sandbox.record.generation == POOLED_GENERATION
            try:
                async with self._snapshotting:
                    await (sandbox.destroy() if is_pooled else sandbox.park())
            except (VmmError, HostError, OSError) as error:
                return f"Sandbox {sandbox_id} could not be saved: {error}"
            return None

        return list(filter(None, await asyncio.gather(*map(park_one, self._sandboxes))))

    def reports(self) -> dict[str, VmReport]:
        return {sandbox_id: sandbox.report() for sandbox_id, sandbox in self._sandboxes.items()}

    async def tidy(self, orders: HeartbeatResponse) -> None:
        for sandbox_id, generation in orders.remove.items():
            with suppress(ConflictError):  # It has been placed here again since.
                await self.remove(sandbox_id, generation)
        is_short_of_disk = self.watch.usage.short_of in ("disk", "metadata")
        records = (sandbox.record for sandbox in self._sandboxes.values())
        in_transit = {record.last_snapshot for record in records if record.is_paused}
        await self.snapshots.tidy(orders.unwanted_snapshots, is_short_of_disk, in_transit)
        await self.templates.tidy(self._disks_in_use, orders.shared_disks, is_short_of_disk)
        if is_short_of_disk:
            await asyncio.to_thread(self._volume.commit)
        for sandbox in self._sandboxes.values():
            sandbox.catch_up_record()

    async def start(self, sandbox_id: str, placement: StartVmRequest, origins: Origins) -> None:
        inherited_uid = None
        async with self._turn_of(sandbox_id):
            earlier = self._find(sandbox_id, placement.generation)
            if earlier and earlier.record.generation < placement.generation:
                # A rollback takes the place of the VM that it ends, so it cannot be refused.
                if earlier.holds_memory and not (earlier.record.is_spare or placement.is_spare):
                    inherited_uid = earlier.record.uid
                await self._remove(sandbox_id, earlier.record.generation)
        if placement.generation <= self._removed.get(sandbox_id, 0):
            raise ConflictError(Code.STALE_GENERATION, "The sandbox was already removed.")
        sandbox = self._find(sandbox_id, placement.generation)
        if sandbox is None:
            restore, version = placement.restore, self._machines.driver.version
            record = VmRecord(
                generation=placement.generation,
                size=placement.size,
                uid=inherited_uid or self._admit(placement),
                egress=placement.egress,
                status="running",
                is_spare=placement.is_spare,
                host_boot=boot_id(),
                template_disk=placement.release.disk_sha256,
                largest_volume_mib=max((drive.size_mib for drive in placement.drives), default=0),
                vmm_version=version
                if not restore or restore.from_disk
                else restore.source.traits.vmm_version,
            )
            sandbox = self._sandboxes[sandbox_id] = self._hold(sandbox_id, record)
        origins = self._origins.setdefault(sandbox_id, origins.for_one_sandbox())
        await sandbox.start(placement, origins)
        if placement.egress.version > sandbox.record.egress.version:  # The order was repeated.
            await sandbox.set_egress(placement.egress, stays_spare=True)

    def require(self, sandbox_id: str, generation: int) -> HostedSandbox:
        sandbox = self._find(sandbox_id, generation)
        if sandbox and sandbox.record.generation == generation:
            return sandbox
        raise ConflictError(Code.SANDBOX_FAILED, "Its host no longer has the VM.")

    async def capture(
        self, sandbox_id: str, generation: int, sequence: int, order: CaptureRequest
    ) -> Captured:
        folder = self.snapshots.folder_of(order.snapshot_id)
        with SNAPSHOT_SECONDS.labels("capture").time():
            return await self.require(sandbox_id, generation).capture(sequence, order, folder)

    async def capture_left_disk(
        self, sandbox_id: str, generation: int, order: CaptureLeftDisk
    ) -> Captured:
        """Snapshot a failed sandbox's disks. They are usable even if the VM's record is not."""
        folder = self.snapshots.folder_of(order.snapshot_id)
        async with self._turn_of(sandbox_id):
            if not folder.exists():
                sandbox = self._find(sandbox_id, generation)
                vm = self._machines.locate(sandbox_id, order.size, self._settings.first_uid)
                is_older = sandbox and sandbox.record.generation != generation
                if is_older or not left_disk.has_disk(vm):
                    raise ConflictError(Code.SANDBOX_FAILED, "Its host no longer has its disk.")
                try:
                    await in_thread(partial(left_disk.capture, vm, self._machines.traits, folder))
                except OSError as error:
                    detail = f"The disk of sandbox {sandbox_id} could not be saved: {error}."
                    raise UnavailableError(Code.STORAGE_FAILED, detail) from error
            return SnapshotManifest.read(folder).captured

    async def detach_volumes(self, sandbox_id: str, generation: int) -> Path | None:
        async with self._turn_of(sandbox_id):
            sandbox = self._find(sandbox_id, generation)
            if sandbox is None or sandbox.record.generation != generation:
                return None
            self._abandon_start(sandbox_id)
            try:
                return await sandbox.detach_volumes()
            except OSError as error:
                detail = f"Its volumes could not be saved: {error}."
                raise UnavailableError(Code.STORAGE_FAILED, detail) from error

    def describe_detached(self, sandbox_id: str, generation: int, folder: Path | None) -> Versions:
        """Return the versions in the folder that `detach_volumes` gave, and what they may lack."""
        sandbox = self._find(sandbox_id, generation)
        if sandbox is None or sandbox.record.generation != generation:
            return Versions(ids=[])
        return Versions(
            ids=drives.versions_in(folder) if folder else [],
            is_unflushed=sandbox.is_unflushed,
            has_lost_writes=sandbox.record.has_lost_writes,
        )

    async def set_egress(self, sandbox_id: str, generation: int, settings: EgressSettings) -> int:
        sandbox = self._find(sandbox_id, generation)
        return await sandbox.set_egress(settings) if sandbox else settings.version

    async def stop(self, sandbox_id: str, generation: int) -> None:
        async with self._turn_of(sandbox_id):
            sandbox = self._find(sandbox_id, generation)
            self._abandon_start(sandbox_id)
            await (sandbox.stop() if sandbox else self._machines.stop(sandbox_id))

    async def remove(self, sandbox_id: str, generation: int) -> None:
        async with self._turn_of(sandbox_id):
            await self._remove(sandbox_id, generation)

    async def _remove(self, sandbox_id: str, generation: int) -> None:
        sandbox = self._find(sandbox_id, generation)
        self._removed[sandbox_id] = max(generation, self._removed.get(sandbox_id, 0))
        if len(self._removed) > _REMEMBERED_REMOVALS:
            self._removed.popitem(last=False)
        self._abandon_start(sandbox_id)
        await (sandbox.destroy() if sandbox else self._machines.destroy(sandbox_id))
        self._sandboxes.pop(sandbox_id, None)
        self._origins.pop(sandbox_id, None)

    def _abandon_start(self, sandbox_id: str) -> None:
        """Make a start that is waiting for a boot or a transfer give up its place in the queue."""
        if origins := self._origins.get(sandbox_id):
            origins.abandon()

    def _disks_in_use(self) -> set[str | None]:
        return {sandbox.record.template_disk for sandbox in self._sandboxes.values()}

    def _turn_of(self, sandbox_id: str) -> asyncio.Lock:
        """Otherwise a slow removal could take the files of the next generation with it."""
        return self._turns.setdefault(sandbox_id, asyncio.Lock())

    def _hold(self, sandbox_id: str, record: VmRecord) -> HostedSandbox:
        return HostedSandbox(sandbox_id, record, self._machines, self.gateway)

    def _find(self, sandbox_id: str, generation: int) -> HostedSandbox | None:
        sandbox = self._sandboxes.get(sandbox_id)
        if sandbox and generation < sandbox.record.generation:
            detail = f"Generation {generation} was superseded by {sandbox.record.generation}."
            raise ConflictError(Code.STALE_GENERATION, detail)
        return sandbox

    def _admit(self, placement: StartVmRequest) -> int:
        """Check that the sandbox fits, whatever control believes, and choose its uid."""
        settings = self._settings
        resident = [sandbox.record for sandbox in self._sandboxes.values() if sandbox.holds_memory]
        used_mib = sum(record.size.memory_mib for record in resident)
        if len(resident) >= settings.max_sandboxes:
            lacking = "room for another sandbox"
        elif used_mib + placement.size.memory_mib > self.memory_mib:
            lacking = "free memory"
        elif shutil.disk_usage(settings.worker_dir).free < settings.disk_reserve_mib * limits.MIB:
            lacking = "free disk"
        elif short_of := self.watch.usage.short_of:
            lacking = f"free {short_of}"
        else:
            # Those on either side are for the VMs that make base snapshots.
            uids = range(settings.first_uid + 1, settings.first_uid + 1 + settings.max_sandboxes)
            return min(set(uids) - {record.uid for record in resident})
        raise UnavailableError(Code.NO_CAPACITY, f"Host {settings.host_name} lacks {lacking}.")
