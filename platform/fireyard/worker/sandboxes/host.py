"""The set of sandboxes on this host: admission, generation checks and clean-up."""

import asyncio
import logging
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
from fireyard.model.snapshots import Captured, CaptureLeftDisk, CaptureRequest, StoreSnapshot
from fireyard.model.volumes import Versions
from fireyard.system.btrfs import DataDisk
from fireyard.system.hardware import boot_id, default_memory_mib, default_vcpus
from fireyard.system.programs import HostError
from fireyard.system.threads import in_thread
from fireyard.worker.egress.gateway_link import GatewayLink
from fireyard.worker.machines import Machines
from fireyard.worker.metrics import SNAPSHOT_SECONDS
from fireyard.worker.sandboxes.records import VmRecord
from fireyard.worker.sandboxes.restore_sources import RestoreSources
from fireyard.worker.sandboxes.sandbox_vm import SandboxVm
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage import failed_disk
from fireyard.worker.storage.manifests import SnapshotManifest
from fireyard.worker.storage.template_cache import TemplateCache
from fireyard.worker.storage.transfers import Requester
from fireyard.worker.storage.wiring import HostStorage
from fireyard.worker.usage.load import LoadSampler
from fireyard.worker.usage.monitor import UsageMonitor
from fireyard.worker.usage.pressure import HostBudget
from fireyard.worker.vmm import drives
from fireyard.worker.vmm.vm import VmmError

log = logging.getLogger(__name__)

_REMEMBERED_REMOVALS = 10_000
_CONCURRENT_SNAPSHOTS = 4
_CLAIM_GATEWAY_SECONDS = 0.5


class SandboxHost:
    """Admits sandboxes, and passes each current request from control to its `SandboxVm`."""

    def __init__(
        self,
        machines: Machines,
        gateway: GatewayLink,
        storage: HostStorage,
        settings: WorkerSettings,
    ) -> None:
        self.gateway = gateway
        self.snapshots = storage.snapshots
        self.templates = TemplateCache(settings, storage.templates)
        real_mib = settings.host_memory_mib or default_memory_mib()
        self.vcpus = settings.host_vcpus or default_vcpus()
        self.memory_mib = int(real_mib * settings.memory_overcommit)
        self._machines = machines
        self._settings = settings
        self._sandboxes: dict[str, SandboxVm] = {}
        self._sources: dict[str, RestoreSources] = {}
        self._data_disk = DataDisk(settings.worker_dir)
        budget = HostBudget(real_mib, self.memory_mib > real_mib, settings.disk_reserve_mib)
        self.monitor = UsageMonitor(self._sandboxes, self._data_disk, budget)
        self.load = LoadSampler(self._sandboxes, self.monitor, gateway)
        # A start request may arrive after the remove request, and must not revive the sandbox.
        self._removed: OrderedDict[str, int] = OrderedDict()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._snapshotting = asyncio.Semaphore(_CONCURRENT_SNAPSHOTS)

    async def adopt(self, resume_hibernated: bool = True) -> None:
        """Take over the VMs that an earlier worker left, and remove those that never started."""
        for vm_id in self._machines.ids_on_disk():
            try:
                record = VmRecord.read(self._machines.folder_of(vm_id))
            except FileNotFoundError:
                log.info("removing %s, which never finished starting", vm_id)
                await self._machines.destroy(vm_id)
            except ValidationError:
                log.exception("not adopting %s: its record is unreadable", vm_id)
            else:
                if resume_hibernated or record.status != "parked":
                    self._sandboxes[vm_id] = self._new_sandbox(vm_id, record)

        async def adopt_one(sandbox: SandboxVm) -> None:
            async with self._snapshotting:
                await sandbox.adopt()

        await asyncio.gather(*map(adopt_one, self._sandboxes.values()))

    async def hibernate_all(self) -> list[str]:
        """Hibernate every VM except pooled VMs, which are destroyed. Return a line per failure."""

        async def hibernate_one(sandbox_id: str) -> str | None:
            sandbox = self._sandboxes[sandbox_id]
            is_pooled = sandbox.record.is_spare and sandbox.record.generation == POOLED_GENERATION
            try:
                async with self._snapshotting:
                    await (sandbox.destroy() if is_pooled else sandbox.hibernate())
            except (VmmError, HostError, OSError) as error:
                return f"Sandbox {sandbox_id} could not be saved: {error}"
            return None

        return list(filter(None, await asyncio.gather(*map(hibernate_one, self._sandboxes))))

    async def keep_clocks_right(self) -> None:
        """Correct each guest's clock at intervals, until cancelled."""
        while True:
            await asyncio.sleep(self._settings.clock_check_seconds)
            await asyncio.gather(*(vm.correct_clock() for vm in self._sandboxes.values()))

    def list_sandboxes(self) -> list[SandboxVm]:
        """Return every VM, including standby VMs."""
        return list(self._sandboxes.values())

    def reports(self) -> dict[str, VmReport]:
        """Return the state of every VM, by sandbox id, for a heartbeat."""
        return {sandbox_id: sandbox.report() for sandbox_id, sandbox in self._sandboxes.items()}

    async def clean_up(self, response: HeartbeatResponse, generic_disk: str | None) -> None:
        """Remove what control's heartbeat response lists, and evict from the caches."""
        for sandbox_id, generation in response.remove.items():
            with suppress(ConflictError):  # The sandbox has since been started here again.
                await self.remove(sandbox_id, generation)
        is_short_of_disk = self.monitor.usage.short_of in ("disk", "metadata")
        records = [sandbox.record for sandbox in self._sandboxes.values()]
        await self.snapshots.clean_up(
            set(response.unwanted_snapshots),
            parent_ids={record.parent for record in records},
            in_transit={record.last_snapshot for record in records if record.is_paused},
            evict_all=is_short_of_disk,
        )
        await self.templates.clean_up(
            lambda: {generic_disk, *(vm.record.template_disk for vm in self._sandboxes.values())},
            response.shared_disks,
            is_short_of_disk,
        )
        if is_short_of_disk:
            await asyncio.to_thread(self._data_disk.commit)
        for sandbox in list(self._sandboxes.values()):
            await sandbox.catch_up_record()

    async def start(
        self, sandbox_id: str, request: StartVmRequest, sources: RestoreSources
    ) -> None:
        """Admit a sandbox and start its VM, replacing any VM of an earlier generation.

        A repeated request waits for the same VM.
        """
        inherited_uid = None
        async with self._lock_of(sandbox_id):
            earlier = self._find(sandbox_id, request.generation)
            if earlier and earlier.record.generation < request.generation:
                # A rollback replaces the VM that it removes, so it skips admission.
                if earlier.uses_memory and not (earlier.record.is_spare or request.is_spare):
                    inherited_uid = earlier.record.uid
                await self._remove(sandbox_id, earlier.record.generation)
        if request.generation <= self._removed.get(sandbox_id, 0):
            raise ConflictError(Code.STALE_GENERATION, "The sandbox was already removed.")
        sandbox = self._find(sandbox_id, request.generation)
        if sandbox is None:
            restore, version = request.restore, self._machines.driver.version
            record = VmRecord(
                generation=request.generation,
                size=request.size,
                uid=inherited_uid or self._admit(request),
                egress=request.egress,
                status="running",
                is_spare=request.is_spare,
                host_boot=boot_id(),
                parent=restore.source.id if restore else None,
                template_disk=request.release.disk_sha256,
                largest_volume_mib=max((drive.size_mib for drive in request.drives), default=0),
                vmm_version=version
                if not restore or restore.from_disk
                else restore.source.traits.vmm_version,
            )
            sandbox = self._sandboxes[sandbox_id] = self._new_sandbox(sandbox_id, record)
        sources = self._sources.setdefault(sandbox_id, sources.for_one_sandbox())
        is_pooled = sandbox.record.is_spare and request.generation == POOLED_GENERATION
        if is_pooled and not request.is_spare:
            await sandbox.repurpose(request, sources)
        else:
            await sandbox.start(request, sources)
        if request.egress.version > sandbox.record.egress.version:  # The VM already existed.
            await sandbox.set_egress(request.egress, stays_standby=True)

    async def claim(
        self, sandbox_id: str, generation: int, sequence: int, settings: EgressSettings
    ) -> int:
        """Confirm that a pooled VM runs, and apply its egress settings. Return their version.

        A slow gateway does not hold up the create. Control then sends the settings again.
        """
        sandbox = self.require(sandbox_id, generation)
        await sandbox.unpause(sequence)
        with suppress(TimeoutError, UnavailableError):
            async with asyncio.timeout(_CLAIM_GATEWAY_SECONDS):
                return await asyncio.shield(sandbox.set_egress(settings))
        return -1

    def require(self, sandbox_id: str, generation: int) -> SandboxVm:
        """Return the sandbox's VM of exactly this generation, or raise `ConflictError`."""
        sandbox = self._find(sandbox_id, generation)
        if sandbox and sandbox.record.generation == generation:
            return sandbox
        raise ConflictError(Code.SANDBOX_FAILED, "The sandbox's host no longer has the VM.")

    async def capture(
        self, sandbox_id: str, generation: int, sequence: int, request: CaptureRequest
    ) -> Captured:
        """Save a snapshot of the sandbox on this host's data disk."""
        folder = self.snapshots.folder_of(request.snapshot_id)
        with SNAPSHOT_SECONDS.labels("capture").time():
            captured = await self.require(sandbox_id, generation).capture(sequence, request, folder)
        if request.is_step:  # Otherwise the gateway merges equal decisions of two steps.
            await self.gateway.synchronise()
        return captured

    async def capture_left_disk(
        self, sandbox_id: str, generation: int, request: CaptureLeftDisk
    ) -> Captured:
        """Snapshot a failed sandbox's disks. They are usable even if the VM's record is not."""
        folder = self.snapshots.folder_of(request.snapshot_id)
        async with self._lock_of(sandbox_id):
            if not folder.exists():
                sandbox = self._find(sandbox_id, generation)
                vm = self._machines.locate(sandbox_id, request.size, self._settings.first_uid)
                is_older = sandbox and sandbox.record.generation != generation
                if is_older or not failed_disk.has_disk(vm):
                    raise ConflictError(
                        Code.SANDBOX_FAILED,
                        f"The host no longer has the disk of sandbox {sandbox_id}.",
                    )
                try:
                    parent = sandbox.record.parent if sandbox else None
                    traits = self._machines.traits
                    await in_thread(partial(failed_disk.capture, vm, traits, parent, folder))
                except OSError as error:
                    detail = f"The disk of sandbox {sandbox_id} could not be saved: {error}."
                    raise UnavailableError(Code.STORAGE_FAILED, detail) from error
            return SnapshotManifest.read(folder).captured

    async def store(self, sandbox_id: str, request: StoreSnapshot, tenant: str) -> None:
        """Store one of the sandbox's snapshots. That works even if the VM has since died."""
        sandbox = self._sandboxes.get(sandbox_id)
        template_id = sandbox.record.template_disk if sandbox else None
        await self.snapshots.store(request, template_id, tenant)
        if sandbox:
            await sandbox.note_stored(request.snapshot_id)

    async def store_detached(
        self, sandbox_id: str, generation: int, versions: list[str], tenant: str
    ) -> None:
        """Store final volume versions, which `detach_volumes` gave."""
        if (folder := await self.detach_volumes(sandbox_id, generation)) is None:
            raise ConflictError(Code.STALE_GENERATION, "The sandbox was already removed.")
        parent = self.require(sandbox_id, generation).record.parent
        await self.snapshots.store_volumes(folder, versions, parent, Requester(tenant))

    async def detach_volumes(self, sandbox_id: str, generation: int) -> Path | None:
        """Stop the VM, and return the folder with its final volumes, or None if there is none."""
        async with self._lock_of(sandbox_id):
            sandbox = self._find(sandbox_id, generation)
            if sandbox is None or sandbox.record.generation != generation:
                return None
            self._abandon_start(sandbox_id)
            try:
                return await sandbox.detach_volumes()
            except OSError as error:
                detail = f"The volumes of sandbox {sandbox_id} could not be saved: {error}."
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
        """Apply egress settings, and return the version in force. A missing VM needs no change."""
        sandbox = self._find(sandbox_id, generation)
        return await sandbox.set_egress(settings) if sandbox else settings.version

    async def stop(self, sandbox_id: str, generation: int) -> None:
        """Kill the sandbox's VM, and keep its disks."""
        async with self._lock_of(sandbox_id):
            sandbox = self._find(sandbox_id, generation)
            self._abandon_start(sandbox_id)
            await (sandbox.stop() if sandbox else self._machines.stop(sandbox_id))

    async def remove(self, sandbox_id: str, generation: int) -> None:
        """Kill the sandbox's VM, delete its files, and reject later starts of this generation."""
        async with self._lock_of(sandbox_id):
            await self._remove(sandbox_id, generation)

    async def _remove(self, sandbox_id: str, generation: int) -> None:
        sandbox = self._find(sandbox_id, generation)
        self._removed[sandbox_id] = max(generation, self._removed.get(sandbox_id, 0))
        if len(self._removed) > _REMEMBERED_REMOVALS:
            self._removed.popitem(last=False)
        self._abandon_start(sandbox_id)
        await (sandbox.destroy() if sandbox else self._machines.destroy(sandbox_id))
        self._sandboxes.pop(sandbox_id, None)
        self._sources.pop(sandbox_id, None)

    def _abandon_start(self, sandbox_id: str) -> None:
        """Make a start that is waiting for a boot or a transfer give up its place in the queue."""
        if sources := self._sources.get(sandbox_id):
            sources.abandon()

    def _lock_of(self, sandbox_id: str) -> asyncio.Lock:
        """Return the sandbox's lock, which stops a slow removal deleting a newer VM's files."""
        return self._locks.setdefault(sandbox_id, asyncio.Lock())

    def _new_sandbox(self, sandbox_id: str, record: VmRecord) -> SandboxVm:
        return SandboxVm(sandbox_id, record, self._machines, self.gateway)

    def _find(self, sandbox_id: str, generation: int) -> SandboxVm | None:
        sandbox = self._sandboxes.get(sandbox_id)
        if sandbox and generation < sandbox.record.generation:
            detail = f"Generation {generation} was superseded by {sandbox.record.generation}."
            raise ConflictError(Code.STALE_GENERATION, detail)
        return sandbox

    def _admit(self, request: StartVmRequest) -> int:
        """Check that the sandbox fits, whatever control believes, and return a free uid for it."""
        settings = self._settings
        resident = [sandbox.record for sandbox in self._sandboxes.values() if sandbox.uses_memory]
        used_mib = sum(record.size.memory_mib for record in resident)
        if len(resident) >= settings.max_sandboxes:
            lacking = "room for another sandbox"
        elif used_mib + request.size.memory_mib > self.memory_mib:
            lacking = "free memory"
        elif self._data_disk.free_bytes() < settings.disk_reserve_mib * limits.MIB:
            lacking = "free disk"
        elif short_of := self.monitor.usage.short_of:
            lacking = f"free {short_of}"
        else:
            # The uids on either side of this range are for the VMs that make boot snapshots.
            uids = range(settings.first_uid + 1, settings.first_uid + 1 + settings.max_sandboxes)
            return min(set(uids) - {record.uid for record in resident})
        raise UnavailableError(Code.NO_CAPACITY, f"Host {settings.host_name} lacks {lacking}.")
