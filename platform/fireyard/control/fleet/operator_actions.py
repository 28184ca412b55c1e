"""What an operator can do to hosts, the fleet's size, rolls and pools, and when it is allowed."""

from dataclasses import dataclass

from fireyard.control.cloud.provider import Cloud
from fireyard.control.fleet import dry_runs
from fireyard.control.fleet.fencing import fence
from fireyard.control.fleet.recovery import recover_host
from fireyard.control.fleet.unrestorable import CANARY_CHECKPOINT
from fireyard.control.sandboxes.resume import Resumer
from fireyard.control.sandboxes.sources import source_for_pool
from fireyard.control.settings import ControlSettings
from fireyard.control.workers.client import Workers
from fireyard.model import limits
from fireyard.model.errors import Code, ConflictError, InvalidRequestError, NotFoundError
from fireyard.model.fleet import ChangeRoll, RollInfo, ScaleFleet, StartRoll
from fireyard.model.host_changes import DrainPlan, RecoveredSandbox, RecoverHost, RollPlan
from fireyard.model.hosts import Cause, Fenced, HostStatus
from fireyard.model.plurals import counted
from fireyard.model.pools import PoolSpec
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.fleet import (
    autoscaler,
    host_losses,
    host_status,
    hosts,
    pools,
    residents,
    rolls,
)
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.fleet.pools import PoolRow
from fireyard.store.lifecycle import failed_disks, sandboxes
from fireyard.store.storage import snapshots


@dataclass(frozen=True)
class OperatorActions:
    """Checks and records an operator's requests. The controllers then do any lengthy work."""

    database: Database
    workers: Workers
    resumer: Resumer
    cloud: Cloud | None
    settings: ControlSettings

    async def find_host(self, name: str) -> HostRow:
        """Return the host, or raise NotFoundError."""
        if host := await hosts.find(self.database, self.settings.host_silence_seconds, name):
            return host
        raise _no_such_host(name)

    async def cordon(self, name: str) -> HostRow:
        """Stop placing sandboxes on the host. This also stops a drain."""
        return await self._set_status(name, "cordoned", "operator")

    async def uncordon(self, name: str) -> HostRow:
        """Put the host in service."""
        return await self._set_status(name, "in_service", None)

    async def drain(self, name: str, retire: bool) -> HostRow:
        """Start moving the host's sandboxes away. With `retire`, the empty host is terminated."""
        if retire and (await self.find_host(name)).instance_id is None:
            detail = (
                f"retire: host {name} is not known to be in a host group, so it cannot be "
                f"terminated. Run `fireyard fleet drain {name}` without `--retire`."
            )
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "retire")
        return await self._set_status(name, "draining", "retire" if retire else "operator")

    async def plan_drain(self, name: str) -> DrainPlan:
        """Predict what `drain` would do."""
        host = await self.find_host(name)
        fleet = await hosts.list_all(self.database, self.settings.host_silence_seconds)
        moving = await sandboxes.list_resident(self.database, name)
        disks = await failed_disks.list_unstored(self.database, name)
        return dry_runs.plan_drain(host, fleet, moving, len(disks))

    async def fence_silent_host(self, name: str) -> Fenced:
        """Fence a host, unless the host still sends heartbeats."""
        silence = self.settings.host_silence_seconds
        is_silent = await hosts.mark_lost_if_silent(self.database, name, silence)
        if is_silent is None:
            raise _no_such_host(name)
        if not is_silent:
            detail = (
                f"Host {name} is still reporting, so it cannot be fenced. "
                f"To empty the host, run `fireyard fleet drain {name}`."
            )
            raise ConflictError(Code.HOST_IS_ALIVE, detail)
        return await fence(self.database, name)

    async def recover(self, name: str, request: RecoverHost) -> list[RecoveredSandbox]:
        """Recover the sandboxes that failed with a host, which may since have been terminated."""
        if not await host_losses.has_existed(self.database, name):
            raise _no_such_host(name)
        host = await hosts.find(self.database, self.settings.host_silence_seconds, name)
        if host and host.used_sandboxes and not host.is_ready:
            detail = (
                f"Host {name} is silent, but its {counted(host.used_sandboxes, 'sandbox')} may "
                "still be running. Confirm that the host is off, and run "
                f"`fireyard fleet fence {name}`."
            )
            raise ConflictError(Code.HOST_NOT_FENCED, detail)
        return await recover_host(self.database, self.resumer, name, request)

    async def discard_unknown_vm(self, name: str, vm_id: str) -> None:
        """Destroy a VM that the host reports as unknown, unless its sandbox still exists."""
        host = await self.find_host(name)
        if vm_id not in host.unknown_vms:
            raise NotFoundError(Code.NOT_FOUND, f"Host {name} reports no unknown VM {vm_id!r}.")
        if (known := await sandboxes.find(self.database, vm_id)) and known.state != State.DELETED:
            detail = (
                f"VM {vm_id} belongs to a sandbox of organisation {known.organisation}, and is "
                "newer than the database's record. A running VM is adopted once there is quota "
                f"for it. To remove the VM, its owner can run `fireyard sandbox delete {vm_id}`."
            )
            raise ConflictError(Code.ALREADY_EXISTS, detail)
        await self.workers.remove_unknown(host, vm_id)

    async def scale(self, changes: ScaleFleet) -> None:
        """Change the minimum fleet size, or turn scale-out and scale-in on or off."""
        groups = self.settings.host_groups or filter(None, [self.settings.local_group])
        maximum = sum(group.max_size for group in groups)
        if changes.floor and changes.floor.hosts > maximum:
            remedy = "On one machine, restart the platform with a higher FIREYARD_MAX_WORKERS"
            if self.settings.host_groups:
                remedy = "Raise a host group's `maxSize` and deploy the stack"
            elif self.settings.drain_guard_namespace:
                remedy = "This fleet has a fixed size. To add a host, label another node"
            detail = (
                f"floor.hosts: cannot keep {changes.floor.hosts} hosts, because the maximum is "
                f"{maximum}. {remedy}."
            )
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "floor.hosts")
        await autoscaler.scale(self.database, changes)

    async def start_roll(self, request: StartRoll) -> RollInfo:
        """Start replacing every host."""
        self._require_host_group()
        if started := await rolls.start(self.database, request.batch, replaces_all=True):
            return started
        detail = "An earlier roll is unfinished. Run `fireyard fleet roll --resume` or `--cancel`."
        raise ConflictError(Code.ROLL_IN_PROGRESS, detail)

    async def plan_roll(self, batch: int) -> RollPlan:
        """Predict what `start_roll` would do."""
        self._require_host_group()
        database = self.database
        fleet = await hosts.list_all(database, self.settings.host_silence_seconds)
        leaving = [host for host in fleet if host.instance_id and host.status != "ending"]
        return dry_runs.plan_roll(
            leaving,
            batch,
            await autoscaler.read(database),
            await rolls.latest(database),
            await residents.list_on(database, [host.name for host in leaving], organisation=None),
            await snapshots.count_dependants(database, CANARY_CHECKPOINT),
        )

    async def change_roll(self, changes: ChangeRoll) -> RollInfo:
        """Pause, resume, cancel or adjust the unfinished roll."""
        if changed := await rolls.change(self.database, changes):
            return changed
        detail = "No roll is in progress. Run `fireyard fleet roll` to start a roll."
        raise NotFoundError(Code.NOT_FOUND, detail)

    async def find_pool(self, name: str) -> PoolRow:
        """Return the pool, or raise NotFoundError."""
        if pool := await pools.find(self.database, name):
            return pool
        detail = f"There is no pool named {name!r}. Run `fireyard pool list`."
        raise NotFoundError(Code.NOT_FOUND, detail)

    async def set_pool(self, name: str, spec: PoolSpec) -> PoolRow:
        """Create or replace a pool, after checking that its VMs could be created."""
        await source_for_pool(self.database, spec)
        if not await pools.put(self.database, name, spec):
            detail = f"There are {limits.POOLS} pools, the limit. Run `fireyard pool delete NAME`."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail)
        return await self.find_pool(name)

    async def delete_pool(self, name: str) -> None:
        """Delete a pool, unless the platform's settings declare the pool."""
        if (await self.find_pool(name)).declared:
            detail = (
                f"Pool {name} is declared in the platform's settings, and would be created again. "
                f"Remove the pool there, or run `fireyard pool set {name} --min 0 --max 0`."
            )
            raise ConflictError(Code.POOL_IS_DECLARED, detail)
        await pools.delete(self.database, name)

    def _require_host_group(self) -> None:
        if self.cloud is None:
            detail = "This platform has no host group, so it cannot launch replacement hosts."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail)

    async def _set_status(self, name: str, status: HostStatus, cause: Cause | None) -> HostRow:
        # The update fails if the host's status has changed since it was read.
        while True:
            host = await self.find_host(name)
            if host.status == "ending" or host.cause in ("termination", "spot"):
                detail = f"Host {name} is terminating ({host.cause}), which cannot be stopped."
                raise ConflictError(Code.HOST_IS_ENDING, detail)
            if await host_status.change_status(self.database, host, status, cause):
                detail = f"An operator set {name} to {status}."
                await autoscaler.add_event(self.database, "status", detail, is_dry_run=False)
                return await self.find_host(name)


def _no_such_host(name: str) -> NotFoundError:
    detail = f"There is no host named {name!r}. Run `fireyard fleet status`."
    return NotFoundError(Code.NOT_FOUND, detail)
