"""Asking a worker to start a VM, and evicting pooled VMs if the host is full."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from fireyard.control.egress.enforcement import NO_NETWORK, Egress
from fireyard.control.workers.client import VmAddress, Workers
from fireyard.model.errors import Code, UnavailableError
from fireyard.model.hosts import StartVmRequest, StartVms
from fireyard.model.snapshots import Restore
from fireyard.model.volumes import Drive
from fireyard.store.database import Database
from fireyard.store.fleet import pooled_vms
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.fleet.pooled_vms import PooledVm
from fireyard.store.lifecycle.groups import Member
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import snapshots, volumes

# Another request may take the freed capacity, or claim the VM that was to be evicted.
_EVICTION_ATTEMPTS = 3


@dataclass(frozen=True)
class Launcher:
    """Starts VMs on hosts that the scheduler has already chosen."""

    database: Database
    workers: Workers
    egress: Egress

    async def start(self, sandbox: SandboxRow) -> None:
        """Start the VM from the snapshot that the row names, or else from its template."""
        restore = await self._restore_of(sandbox)
        await self._start(sandbox, await self._request(sandbox, sandbox.generation, restore))

    async def start_group(self, sample: SandboxRow, members: list[Member]) -> None:
        """Start sandboxes that are all like `sample`, with one request to each host.

        A member whose network settings have changed since its create starts with no network.
        """
        common = await self._request(sample, sample.generation, await self._restore_of(sample))
        closed = common.model_copy(update={"egress": NO_NETWORK})
        by_host: defaultdict[tuple[str, bool], list[Member]] = defaultdict(list)
        for member in members:
            by_host[member.host, bool(member.egress_changes)].append(member)
        starts = (
            self._start_many(together, closed if has_changed else common)
            for (_, has_changed), together in by_host.items()
        )
        for failure in await asyncio.gather(*starts, return_exceptions=True):
            if failure:
                raise failure

    async def start_copy(self, sandbox: SandboxRow, host: HostRow, restore: Restore) -> None:
        """Start a moving sandbox's copy on `host`. The copy waits paused, with no network."""
        copy = VmAddress.of_copy(sandbox, host)
        request = await self._request(sandbox, copy.generation, restore, is_standby=True)
        await self._start(copy, request)

    async def remove_pooled(self, vm: PooledVm) -> None:
        """Remove a pooled VM from its host and from the database."""
        await self.workers.remove(vm)
        await pooled_vms.forget(self.database, [vm.id])

    async def _restore_of(self, sandbox: SandboxRow) -> Restore | None:
        if not (snapshot_id := sandbox.disk_snapshot_id or sandbox.snapshot_id):
            return None
        source = await snapshots.find(self.database, snapshot_id)
        if source is None:
            detail = f"The parent of sandbox {sandbox.id} could not be saved. Retry the fork."
            raise UnavailableError(Code.STORAGE_FAILED, detail)
        from_disk = sandbox.operation_detail.from_disk
        is_own = (source.sandbox_id, source.timeline) == (sandbox.id, sandbox.timeline)
        return Restore(source=source, is_continuation=is_own and not from_disk, from_disk=from_disk)

    async def _request(
        self,
        sandbox: SandboxRow,
        generation: int,
        restore: Restore | None,
        is_standby: bool = False,
    ) -> StartVmRequest:
        return StartVmRequest(
            generation=generation,
            organisation_id=sandbox.organisation_id,
            release=sandbox.release,
            size=sandbox.size,
            egress=await self.egress.settings_of(sandbox, generation),
            restore=restore,
            is_spare=is_standby,
            stays_paused=is_standby,
            drives=await self._drives_of(sandbox, restore),
        )

    async def _start(self, vm: SandboxRow | VmAddress, request: StartVmRequest) -> None:
        await self._making_room(vm.host, partial(self.workers.start, vm, request))

    async def _start_many(self, members: list[Member], common: StartVmRequest) -> None:
        request = StartVms(common=common, keys=self.egress.keys_of(members))

        async def start() -> None:  # Starting a VM that already runs does nothing.
            for error in (await self.workers.start_many(members, request)).values():
                if error.code != Code.STALE_GENERATION:  # The owner has just deleted that one.
                    raise error

        await self._making_room(members[0].host, start)

    async def _making_room(self, host: str, start: Callable[[], Awaitable[None]]) -> None:
        for _ in range(_EVICTION_ATTEMPTS):
            try:
                return await start()
            except UnavailableError as error:
                if error.code != Code.NO_CAPACITY:
                    raise
            if not await self._evict_pooled(host):
                break  # Another request may have just evicted the VM, so try once more.
        return await start()

    async def _drives_of(self, sandbox: SandboxRow, restore: Restore | None) -> list[Drive]:
        if not sandbox.volumes:
            return []
        versions = (
            restore.source.volumes
            if restore
            else await volumes.list_versions(self.database, sandbox)
        )
        return [
            Drive(**vars(volume), version=version)
            for volume, version in zip(sandbox.volumes, versions, strict=True)
        ]

    async def _evict_pooled(self, host: str) -> bool:
        """Remove the pooled VMs that no longer fit on the host. Return whether there were any."""
        await pooled_vms.dismiss_overflow(self.database, host)
        leaving = await pooled_vms.list_leaving(self.database, host)
        await asyncio.gather(*map(self.remove_pooled, leaving))
        return bool(leaving)
