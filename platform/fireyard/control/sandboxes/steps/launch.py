"""Starting a sandbox's VM on the host that has been chosen. Pooled VMs give way to it."""

import asyncio

from fireyard.control.egress.enforcement import Egress
from fireyard.control.workers.client import Workers
from fireyard.model.errors import Code, UnavailableError
from fireyard.model.hosts import StartVmRequest
from fireyard.model.snapshots import Restore
from fireyard.model.volumes import Drive
from fireyard.store.database import Database
from fireyard.store.fleet import pooled_vms
from fireyard.store.fleet.pooled_vms import PooledVm
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import snapshots, volumes

# Others may take the room that was made, or claim the VM that was to give way.
_TIMES_GIVEN_WAY = 3


class Launcher:
    def __init__(self, database: Database, workers: Workers, egress: Egress) -> None:
        self._database = database
        self._workers = workers
        self._egress = egress

    async def start(self, sandbox: SandboxRow) -> None:
        """From the snapshot that its row names, or else from its template."""
        restore = None
        if snapshot_id := sandbox.disk_snapshot_id or sandbox.snapshot_id:
            source = await snapshots.find(self._database, snapshot_id)
            if source is None:
                detail = "The sandbox that it is forked from could not be saved. Try again."
                raise UnavailableError(Code.STORAGE_FAILED, detail)
            from_disk = sandbox.operation_detail.from_disk
            is_own = (source.sandbox_id, source.timeline) == (sandbox.id, sandbox.timeline)
            restore = Restore(
                source=source, is_continuation=is_own and not from_disk, from_disk=from_disk
            )
        await self._order(sandbox, restore, is_copy=False)

    async def start_copy(self, copy: SandboxRow, restore: Restore) -> None:
        """It answers once, with no network, and then waits paused."""
        await self._order(copy, restore, is_copy=True)

    async def remove_pooled(self, vm: PooledVm) -> None:
        await self._workers.remove(vm)
        await pooled_vms.forget(self._database, [vm.id])

    async def _order(self, sandbox: SandboxRow, restore: Restore | None, is_copy: bool) -> None:
        order = StartVmRequest(
            generation=sandbox.generation,
            organisation_id=sandbox.organisation_id,
            release=sandbox.release,
            size=sandbox.size,
            egress=await self._egress.settings_of(sandbox),
            restore=restore,
            is_spare=is_copy,
            stays_paused=is_copy,
            drives=await self._drives_of(sandbox, restore),
        )
        for _ in range(_TIMES_GIVEN_WAY):
            try:
                return await self._workers.start(sandbox, order)
            except UnavailableError as error:
                if error.code != Code.NO_CAPACITY:
                    raise
            if not await self._give_way(sandbox.host):
                break  # Another request may have just removed the one that was in the way.
        return await self._workers.start(sandbox, order)

    async def _drives_of(self, sandbox: SandboxRow, restore: Restore | None) -> list[Drive]:
        if not sandbox.volumes:
            return []
        versions = (
            restore.source.volumes
            if restore
            else await volumes.list_versions(self._database, sandbox)
        )
        return [
            Drive(**vars(volume), version=version)
            for volume, version in zip(sandbox.volumes, versions, strict=True)
        ]

    async def _give_way(self, host: str) -> bool:
        await pooled_vms.dismiss_overflow(self._database, host)
        leaving = await pooled_vms.list_leaving(self._database, host)
        await asyncio.gather(*map(self.remove_pooled, leaving))
        return bool(leaving)
